"""A learning curve of an own estimator, against scikit-learn's `learning_curve` on the same cores.

Both fit the same sizes, on 5 folds or on one split, and predict training and held-out rows. Our
time is that of `client.run` on a warm service: the upload, the split and its checks, the fits, the
forecast, and with folds one more fit of the best size. Both keep their process pools warm.
"""

import statistics
import sys

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import learning_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.service import start_warm_service
from benchmarks.timing import format_timings, time_call

TRIAL_COUNT, FOLD_COUNT, TRAIN_FRACTION = 3, 5, 0.7
SIZE_FRACTIONS = 0.1, 0.325, 0.55, 0.775, 0.99
MAX_RATIO, EXTRA_SECONDS = 1.2, 1.0
ESTIMATORS = {
    "logistic pipeline": make_pipeline(StandardScaler(), LogisticRegression()),
    "histogram boosting": HistGradientBoostingClassifier(random_state=0),
    "random forest": RandomForestClassifier(50, random_state=0),
}


def compare_curves(client, estimator, row_count, fold_count, trial_count):
    """Return the seconds of Heldout and of scikit-learn. The first trial of each warms up."""
    train_count = int(TRAIN_FRACTION * row_count)
    max_size = train_count - train_count // (fold_count or train_count + 1)
    sizes = [int(fraction * max_size) for fraction in SIZE_FRACTIONS]
    study = {"kind": "learning_curve", "sizes": sizes, "folds": fold_count}
    validation_end = (train_count + row_count) // 2
    splits = fold_count or [np.split(np.arange(validation_end), [train_count])]
    scored_end = train_count if fold_count else validation_end

    def time_both(seed):
        features, labels = make_classification(row_count, 20, n_informative=10, random_state=seed)
        frame = pd.DataFrame(features).add_prefix("x")
        table = frame.assign(y=labels)
        fields = {"model": estimator, "studies": [study], "progress": False}
        options = {"train_sizes": sizes, "cv": splits, "scoring": "neg_log_loss", "n_jobs": -1}
        rows = frame[:scored_end], labels[:scored_end]
        return (
            time_call(lambda: client.run(table, "y", **fields))[0],
            time_call(lambda: learning_curve(estimator, *rows, **options))[0],
        )

    return zip(*[time_both(seed) for seed in range(trial_count + 1)][1:], strict=True)


def main(row_count=20_000, trial_count=TRIAL_COUNT):
    with start_warm_service("iris") as client:
        for name, estimator in ESTIMATORS.items():
            for fold_count in FOLD_COUNT, None:
                own, peer = compare_curves(client, estimator, row_count, fold_count, trial_count)
                goal = MAX_RATIO * statistics.median(peer) + EXTRA_SECONDS
                print(f"{name}, {row_count:,} rows, {fold_count or 'no'} folds")
                print(f"  Heldout:      {format_timings(own)}")
                print(f"  scikit-learn: {format_timings(peer)}")
                print(f"  {statistics.median(own) / goal:.2f} times the goal of {goal:.2f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
