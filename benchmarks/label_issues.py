"""The label issues of `explain` against cleanlab's, on errors that are planted in real tables.

python -m benchmarks.label_issues PANEL [TABLE ...]

PANEL has `tables.csv` (name, target, task) and, for each table, NAME/train.csv.
Both methods get the same out-of-fold probabilities, from a search. A flagged row that was not
planted counts as a false positive, although the table's own label may be wrong.
"""

import sys
from contextlib import closing
from io import BytesIO
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues

from heldout_core.readers.options import ReadOptions
from heldout_core.services.datasets import upload_dataset
from heldout_core.services.models import open_model
from heldout_core.services.reports import load_study_results
from heldout_core.services.submission import submit_run
from heldout_core.settings import Settings
from heldout_core.store.backend import Backend
from heldout_core.studies.run_spec import RunSpec
from heldout_worker.runner import Runner

# `uniform` draws any other class. `pair` always takes the next class, as a systematic error would.
CASES = [("uniform", 0.05), ("pair", 0.1)]
STUDIES = [{"kind": "search"}, {"kind": "explain"}]


def plant_errors(labels, pattern, rate):
    """Return the changed labels, and the changed rows' numbers from 1."""
    generator = np.random.default_rng(1)
    codes, classes = pd.factorize(labels, sort=True)
    is_changed = generator.random(len(codes)) < rate
    offsets = generator.integers(1, len(classes), len(codes)) if pattern == "uniform" else 1
    return classes[(codes + is_changed * offsets) % len(classes)], np.flatnonzero(is_changed) + 1


def run_studies(backend, frame, target):
    """Return the rows that `explain` flags, the rows that cleanlab flags, and the checked rows."""
    dataset = upload_dataset(backend, "t.csv", frame.to_csv(index=False).encode(), ReadOptions())
    spec = RunSpec(dataset=dataset.id, target=target, task="classification", studies=STUDIES)
    run_id, runner = submit_run(backend, spec), Runner(backend, "cpu", "cpu")
    while runner.run_next_task():
        pass
    with backend.database.begin_read_session() as session:
        summary = load_study_results(session, run_id)["explain"].summary
    flagged_rows = []
    if summary.label_issue_count:
        content = backend.files.load_artifact(run_id, "explain.label_issues.csv")
        flagged_rows = pd.read_csv(BytesIO(content)).row
    fit, store = open_model(backend, summary.model_id)
    predictions = store.load_predictions(fit)
    checked_rows = store.load_row_numbers()[predictions.indices]
    is_flagged = find_label_issues(predictions.labels, predictions.outputs, n_jobs=1)
    return flagged_rows, checked_rows[is_flagged], checked_rows


def measure_case(frame, target, pattern, rate):
    labels, planted_rows = plant_errors(frame[target], pattern, rate)
    with TemporaryDirectory() as home, closing(Backend(Settings(home=home))) as backend:
        *all_flagged_rows, checked_rows = run_studies(
            backend, frame.assign(**{target: labels}), target
        )
    scores = {"planted": np.isin(planted_rows, checked_rows).sum()}
    for name, flagged_rows in zip(("heldout", "cleanlab"), all_flagged_rows, strict=True):
        hit_count = np.isin(flagged_rows, planted_rows).sum()
        scores[f"{name}_precision"] = hit_count / max(len(flagged_rows), 1)
        scores[f"{name}_recall"] = hit_count / scores["planted"]
    return scores


def main():
    panel, *names = sys.argv[1:]
    tables = pd.read_csv(Path(panel, "tables.csv")).set_index("name")
    rows = {}
    for name, case in product(names or tables.query("task == 'classification'").index, CASES):
        frame = pd.read_csv(Path(panel, name, "train.csv"), dtype=str, keep_default_na=False)
        rows[name, *case] = measure_case(frame, tables.target[name], *case)
    results = pd.DataFrame.from_dict(rows, orient="index")
    print(results.to_string(float_format="{:.3f}".format))
    print(results.drop(columns="planted").mean().to_string(float_format="{:.3f}".format))
    win_count = (results.heldout_precision >= results.cleanlab_precision).sum()
    print(f"precision at least cleanlab's: {win_count} of {len(results)}")


if __name__ == "__main__":
    main()
