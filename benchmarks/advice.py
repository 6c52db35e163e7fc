"""Checks the diagnosis's advice by taking it: does the first remedy improve the test score?

python -m benchmarks.advice PANEL [CASE ...]

PANEL has `tables.csv` (name, target, task) and, for each table, NAME/train.csv and NAME/test.csv.
A case trains on part of the training rows, so that the advice to collect twice as many can be
taken. Any other remedy is taken by posting its `spec` unchanged. CASE is a name or its start.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.service import start_warm_service

MAX_ROW_COUNT = 1500
LINEAR, TREES, MLP = ({"family": family} for family in ("linear", "boosted_trees", "mlp"))
OVERFITTED_TREES = TREES | {"patience": None, "rounds": 100, "min_leaf_rows": 1}
OVERFITTED_TREES |= {"learning_rate": 0.3}
METRICS = {"classification": "loss", "regression": "rmse"}


def keep_rows(frame, target, is_test):
    return frame


def add_noise_columns(frame, target, is_test):
    noise = np.random.default_rng(int(is_test)).normal(size=(len(frame), 40))
    return frame.join(pd.DataFrame(noise, frame.index).add_prefix("noise_"))


def shuffle_some_labels(frame, target, is_test):
    """A quarter of the training labels are drawn again. The test labels stay right."""
    if is_test:
        return frame
    generator = np.random.default_rng(0)
    is_changed = generator.random(len(frame)) < 0.25
    random_labels = generator.permutation(frame[target].to_numpy())
    return frame.assign(**{target: frame[target].mask(is_changed, random_labels)})


@dataclass(frozen=True)
class Case:
    table: str
    model: dict | None = None
    """None diagnoses the champion of a search."""
    plant_fault: Callable = keep_rows
    families: tuple[str, ...] | None = None
    metric: str | None = None

    def list_studies(self):
        if self.model:
            return [{"kind": "diagnosis", "model": self.model}]
        search = {"kind": "search"} | ({"families": self.families} if self.families else {})
        return [search, {"kind": "diagnosis", "model": "best"}]


CASES = {
    "champion-concrete": Case("concrete"),
    "champion-vehicle": Case("vehicle"),
    "champion-credit-g": Case("credit-g"),
    "champion-sick": Case("sick"),
    "champion-grid-stability": Case("grid-stability"),
    "champion-california": Case("california"),
    "champion-spambase": Case("spambase"),
    "champion-noise-columns-concrete": Case("concrete", plant_fault=add_noise_columns),
    "champion-noise-columns-grid": Case("grid-stability", plant_fault=add_noise_columns),
    "champion-wrong-labels-splice": Case("splice", plant_fault=shuffle_some_labels),
    "champion-linear-only-concrete": Case("concrete", families=("linear",)),
    "champion-trees-only-grid": Case("grid-stability", families=("boosted_trees",)),
    "linear-concrete": Case("concrete", LINEAR),
    "linear-california": Case("california", LINEAR),
    "linear-cpu-activity": Case("cpu-activity", LINEAR),
    "linear-grid-stability": Case("grid-stability", LINEAR),
    "linear-sick": Case("sick", LINEAR),
    "linear-sick-f1": Case("sick", LINEAR, metric="f1"),
    "linear-cmc": Case("cmc", LINEAR),
    "linear-abalone-mae": Case("abalone", LINEAR, metric="mae"),
    "linear-noise-columns-credit-g": Case("credit-g", LINEAR | {"C": 100}, add_noise_columns),
    "linear-wrong-labels-splice": Case("splice", LINEAR, shuffle_some_labels),
    "linear-penalized-spambase": Case("spambase", LINEAR | {"C": 1e-4}),
    "linear-penalized-vehicle": Case("vehicle", LINEAR | {"C": 1e-3}, metric="accuracy"),
    "linear-satellite": Case("satellite", LINEAR),
    "linear-splice": Case("splice", LINEAR),
    "linear-weighted-grid": Case("grid-stability", LINEAR | {"class_weight": "balanced"}),
    "linear-cubic-abalone": Case("abalone", LINEAR | {"degree": 3, "C": 100}),
    "trees-vehicle": Case("vehicle", TREES),
    "trees-abalone": Case("abalone", TREES),
    "trees-overfitted-credit-default": Case("credit-default", OVERFITTED_TREES),
    "trees-overfitted-cmc": Case("cmc", OVERFITTED_TREES),
    "trees-few-rounds-adult": Case("adult", TREES | {"rounds": 3}),
    "mlp-one-unit-satellite": Case("satellite", MLP | {"hidden": [1], "epochs": 20}),
}


def take_advice(client, case, directory, table):
    """Return the first remedy, with the champion's test scores before and after it."""
    train, test = (
        case.plant_fault(pd.read_csv(directory / f"{part}.csv"), table.target, part == "test")
        for part in ("train", "test")
    )
    row_count = min(len(train) // 2, MAX_ROW_COUNT)
    # The order of the file is kept, since the split may depend on it.
    ranks = np.random.default_rng(0).permutation(len(train))
    fields = {"target": table.target, "task": table.task, "studies": case.list_studies()}
    fields |= {"metric": case.metric or "loss", "split": {"test_dataset": test}}
    run = client.run(train[ranks < row_count], progress=False, **fields)
    summary = run.summary("diagnosis")
    result = {"diagnosis": summary["diagnosis"]}
    if not summary["remedies"]:
        return result
    remedy = summary["remedies"][0]
    if remedy["remedy"] == "more_data":
        changed_run = client.run(train[ranks < 2 * row_count], progress=False, **fields)
    else:
        changed_run = client.run(remedy["spec"], progress=False)
    metric = case.metric or METRICS[table.task]
    before, after = (
        tested_run.evaluate().table().iloc[0][f"test_{metric}"] for tested_run in (run, changed_run)
    )
    is_improved = after < before if metric in ("loss", "rmse", "mae") else after > before
    scores = {"metric": metric, "before": before, "after": after, "is_improved": is_improved}
    return result | {"remedy": remedy["remedy"]} | scores


def main():
    panel, *prefixes = sys.argv[1:]
    tables = pd.read_csv(Path(panel, "tables.csv")).set_index("name")
    rows = {}
    with start_warm_service("iris") as client:
        for name, case in CASES.items():
            if name.startswith(tuple(prefixes) or ""):
                directory = Path(panel, case.table)
                rows[name] = take_advice(client, case, directory, tables.loc[case.table])
                print(name, *rows[name].values(), file=sys.stderr)
    print(pd.DataFrame.from_dict(rows, orient="index").to_string(float_format="{:.4g}".format))
    outcomes = [row["is_improved"] for row in rows.values() if "remedy" in row]
    print(
        f"a remedy was offered in {len(outcomes)} of {len(rows)} cases, and the first improved the "
        f"test score in {sum(outcomes)}"
    )


if __name__ == "__main__":
    main()
