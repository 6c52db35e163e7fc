"""How often the default split keeps dependent rows apart, and leaves independent ones shuffled.

python -m benchmarks.dependence [tuning | held-out] [TEXT IN THE TABLES' NAMES]

A table with related rows counts as dependent if shuffling flatters a reference model that knows
the true structure: LightGBM, which the check does not use. Otherwise either split is right.
"""

import sys
import time
from dataclasses import dataclass

import lightgbm
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.dependence_tables import CASES, Case
from heldout_core.data.preparation import prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.readers.files import read_file

FOLD_COUNT, MAX_REFERENCE_ROWS = 5, 10_000
# The share of the target's variance, or of the trivial Brier score, that shuffling must gain.
MIN_FLATTERY = 0.05
# A split keeps entities apart if at most this share of the test rows have theirs in training.
MAX_SHARED_ENTITY_SHARE = 0.25


@dataclass(frozen=True)
class Result:
    case: Case
    label: str
    is_right: bool
    cpu_seconds: float


def measure_flattery(table):
    frame = table.frame[:MAX_REFERENCE_ROWS].drop(columns=["kappa", "file"], errors="ignore")
    label = frame.pop("label")
    is_number = pd.api.types.is_numeric_dtype(label)
    targets = (label.to_frame() if is_number else pd.get_dummies(label)).to_numpy(float)
    features = np.column_stack([pd.factorize(frame[name], sort=True)[0] for name in frame])
    rng = np.random.default_rng(0)
    if table.entities is not None:
        entities = table.entities[: len(frame)]
        blocked_folds = rng.permutation(entities.max() + 1)[entities] % FOLD_COUNT
    else:
        times = table.times[: len(frame)]
        blocked_folds = np.sort(times).searchsorted(times) * FOLD_COUNT // len(times)

    def compute_error(folds):
        squared_error = 0
        for target in targets.T:
            for fold in range(FOLD_COUNT):
                train_set = lightgbm.Dataset(features[folds != fold], target[folds != fold])
                parameters = {"verbosity": -1, "num_threads": 1, "min_data_in_leaf": 5}
                booster = lightgbm.train(parameters | {"learning_rate": 0.2}, train_set, 40)
                predictions = booster.predict(features[folds == fold], num_threads=1)
                squared_error += ((predictions - target[folds == fold]) ** 2).sum()
        return squared_error / len(targets) / targets.var(axis=0).sum()

    return compute_error(blocked_folds) - compute_error(rng.permutation(blocked_folds))


def keeps_rows_apart(table, train, test):
    if table.times is not None and table.times[train].max() <= table.times[test].min():
        return True
    if table.entities is None:
        return False
    return np.isin(table.entities[test], table.entities[train]).mean() <= MAX_SHARED_ENTITY_SHARE


def run_case(case):
    table = case.load()
    data = read_file(table.frame.to_csv(index=False).encode())[0]
    spec = DataSpec(dataset="benchmark", target="label")
    start = time.process_time()
    prepared = prepare_table(data, spec)
    middle = time.process_time()
    # A resolved spec gives the same split without the check.
    prepare_table(data, spec.model_copy(update={"split": prepared.rule.spec}))
    cpu_seconds = max(2 * middle - start - time.process_time(), 0)
    findings = [finding for finding in prepared.findings if finding.code.startswith("split_by_")]
    label, is_right, flattery = "independent", not findings, ""
    if table.entities is not None or table.times is not None:
        difference = measure_flattery(table)
        label = "dependent" if difference >= MIN_FLATTERY else "related, harmless"
        is_right = keeps_rows_apart(table, prepared.parts[0], prepared.parts[2])
        flattery = f"{difference:.2f}"
    split = "; ".join(" ".join([finding.code, *finding.columns]) for finding in findings)
    outcome = "" if is_right or label == "related, harmless" else "**wrong**"
    cells = case.name, f"{len(data.frame):,}", label, flattery, split or "shuffled", outcome
    print(f"| {' | '.join(cells)} | {cpu_seconds:.2f} |")
    return Result(case, label, is_right, cpu_seconds)


def print_summary(name, results):
    dependent = [result.is_right for result in results if result.label == "dependent"]
    independent = [not result.is_right for result in results if result.label == "independent"]
    seconds = [result.cpu_seconds for result in results]
    print(
        f"{name}: {len(results)} tables, {sum(result.case.is_real for result in results)} real. "
        f"Caught {sum(dependent)} of {len(dependent)} dependent, and changed the split of "
        f"{sum(independent)} of {len(independent)} independent. CPU seconds: median "
        f"{np.median(seconds):.2f}, 90th percentile {np.quantile(seconds, 0.9):.2f}, maximum "
        f"{max(seconds):.2f}"
    )


def main(part=None, name_text=""):
    cases = [
        case
        for case in CASES
        if part in (None, "held-out" if case.is_held_out else "tuning") and name_text in case.name
    ]
    print("\n| Table | Rows | Label | Flattery | Split | | CPU s |\n" + "|---" * 7 + "|")
    with threadpool_limits(1):
        results = [run_case(case) for case in cases]
    print()
    for name, is_held_out in ("Tuning", False), ("Held out", True):
        if part_results := [result for result in results if result.case.is_held_out == is_held_out]:
            print_summary(name, part_results)


if __name__ == "__main__":
    main(*sys.argv[1:])
