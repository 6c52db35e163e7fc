"""The diagnosis on synthetic problems whose correct diagnosis is known by construction.

python -m benchmarks.diagnosis [FIRST_SEED [COUNT]]
"""

import sys
from collections import Counter
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.special import softmax

from benchmarks.service import start_warm_service

# Seeds below this one served to tune the diagnosis.
FIRST_SEED, PROBLEM_COUNT = 1000, 120
LINEAR = {"family": "linear"}
MLP = {"family": "mlp", "learning_rate": 0.003}
TREES = {"family": "boosted_trees"}
# For each kind: the expected diagnosis, true function, row range, column range and model.
KINDS = [
    ("high_bias", "curved", (1500, 6000), (3, 9), LINEAR),
    ("high_variance", "flat", (250, 450), (70, 130), LINEAR | {"C": 30}),
    ("near_limit", "flat", (5000, 14_000), (3, 9), LINEAR),
    ("high_bias", "flat", (1500, 4000), (4, 15), LINEAR | {"C": 1e-4}),
    ("high_variance", "flat", (250, 500), (5, 8), LINEAR | {"degree": 3, "C": 100}),
    ("near_limit", "product", (9000, 16_000), (3, 5), LINEAR | {"degree": 2}),
    ("high_bias", "curved", (1500, 4000), (3, 7), MLP | {"hidden": [1]}),
    (
        "high_variance",
        "flat",
        (250, 450),
        (10, 25),
        MLP | {"hidden": [64, 64], "patience": None, "epochs": 120},
    ),
    ("high_bias", "curved", (1500, 4000), (3, 7), TREES | {"rounds": 3}),
    (
        "high_variance",
        "flat",
        (300, 600),
        (5, 12),
        TREES | {"patience": None, "rounds": 80, "min_leaf_rows": 1, "learning_rate": 0.3},
    ),
    ("near_limit", "flat", (8000, 20_000), (8, 20), LINEAR),
    ("high_bias", "product", (800, 3000), (3, 7), LINEAR),
]


def problem(seed):
    """Return a frame, the model to diagnose, and the expected diagnosis."""
    rng = np.random.default_rng(seed)
    expected_diagnosis, shape, row_range, column_range, model = KINDS[seed % len(KINDS)]
    x = rng.normal(size=(rng.integers(*row_range), rng.integers(*column_range)))
    class_count = rng.choice([0, 2, 3])
    nonlinear_terms = {
        "flat": [],
        "product": [x[:, 0] * x[:, 1], x[:, 2] ** 2],
        "curved": [np.sin(2 * x[:, 0]), np.abs(x[:, 1]), x[:, 1] * x[:, 2]],
    }[shape]

    def combine_terms(terms):
        scores = terms @ rng.normal(size=(terms.shape[1], max(class_count, 1)))
        scores -= scores.mean(axis=1, keepdims=True) * (class_count > 0)
        return (scores - scores.mean(axis=0)) / scores.std()

    scores = rng.uniform(0.6, 1.2) * (
        combine_terms(x)
        + (1.2 * combine_terms(np.transpose(nonlinear_terms)) if nonlinear_terms else 0)
    )
    if class_count:
        y = (softmax(scores, axis=1).cumsum(axis=1) < rng.random((len(x), 1))).sum(axis=1)
    else:
        y = scores[:, 0] + rng.normal(size=len(x))
    return pd.DataFrame(x).add_prefix("x").assign(y=y), model, expected_diagnosis


def main(first_seed=FIRST_SEED, problem_count=PROBLEM_COUNT):
    confusion_counts = Counter()
    with start_warm_service("iris") as client, TemporaryDirectory() as directory:
        for seed in range(first_seed, first_seed + problem_count):
            frame, model, expected_diagnosis = problem(seed)
            frame.to_parquet(path := f"{directory}/table.parquet")
            spec = {"dataset": client.upload(path)["id"], "target": "y"}
            run = client.wait(
                client.submit(spec | {"studies": [{"kind": "diagnosis", "model": model}]})["id"]
            )
            summary = client.results(run["id"])["studies"]["diagnosis"]["summary"]
            confusion_counts[expected_diagnosis, summary["diagnosis"]] += 1
            if summary["diagnosis"] != expected_diagnosis:
                print(f"  seed {seed} is {expected_diagnosis}. {summary['text']}")
    correct_count = sum(
        count
        for (expected_diagnosis, actual_diagnosis), count in confusion_counts.items()
        if expected_diagnosis == actual_diagnosis
    )
    opposite_count = (
        confusion_counts["high_bias", "high_variance"]
        + confusion_counts["high_variance", "high_bias"]
    )
    print(
        f"\ndiagnosis: right in {correct_count} of {problem_count}, "
        f"the opposite fault in {opposite_count}"
    )
    for (expected_diagnosis, actual_diagnosis), count in sorted(confusion_counts.items()):
        print(f"  {expected_diagnosis} called {actual_diagnosis}: {count}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
