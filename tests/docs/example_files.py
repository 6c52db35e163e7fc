"""Small generated files with the names that the examples in the documents use."""

import numpy as np

from tests import support
from tests.images import make_class_files

ROW_COUNT = 120
ESTIMATOR_MODULE = """
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

pipeline = make_pipeline(StandardScaler(), LogisticRegression())
"""


def make_table(seed):
    frame = support.make_classification_frame(ROW_COUNT, classes=2, seed=seed)
    return frame.rename(columns={"label": "y"})


def write_example_files(directory, seed):
    """Tables of different seeds have different ledgers and shares."""
    table, row_indices = make_table(seed), np.arange(ROW_COUNT)
    tables = {
        "data.csv": table,
        "edited.csv": table.drop(columns="e"),
        "new.csv": make_table(seed + 1).drop(columns="y"),
        "march.csv": make_table(seed + 1),
        "penguins.csv": table.rename(columns={"y": "sex"}),
        "visits.csv": table.assign(
            patient=row_indices // 3,
            zip=row_indices % 4,
            discharged=[f"{index % 28 + 1}/01/2024" for index in row_indices],
        ),
        "messages.csv": table[["y"]]
        .assign(message=[f"this is message {i} of {label}" for i, label in enumerate(table.y)])
        .rename(columns={"y": "spam"}),
    }
    for name, frame in tables.items():
        frame.to_csv(directory / name, index=False)
    (directory / "models.py").write_text(ESTIMATOR_MODULE)
    images = make_class_files(15, prefix="photos/", first_seed=seed)
    images |= make_class_files(1, prefix="new/", first_seed=seed + 100)
    for name, content in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
