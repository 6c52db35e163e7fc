"""Coverage and size of ranges and sets, against MAPIE around the same predictions.

    python -m benchmarks.conformal PANEL_DIRECTORY [TABLE ...]

The directory has `tables.csv`, with the columns `name` and `target`, and for each name a
subdirectory with `train.csv` and `test.csv`. The service never sees `test.csv` before predicting.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from heldout import Client

COVERAGE = 0.9


class StoredRegressor(RegressorMixin, BaseEstimator):
    """Its only feature is Heldout's prediction."""

    def fit(self, features, labels):
        self.n_features_in_ = self.fitted_ = 1
        return self

    def predict(self, features):
        return features[:, 0]


class StoredClassifier(ClassifierMixin, BaseEstimator):
    """Its features are Heldout's probabilities."""

    def fit(self, features, labels):
        self.n_features_in_ = features.shape[1]
        self.classes_ = np.arange(features.shape[1])
        return self

    def predict_proba(self, features):
        return features

    def predict(self, features):
        return features.argmax(axis=1)


def measure_ranges(held_out: pd.DataFrame, predictions: pd.DataFrame, labels: pd.Series) -> dict:
    """Return (whether each row is covered, its width) by method."""
    features = held_out[["prediction"]].to_numpy()
    peer = SplitConformalRegressor(StoredRegressor().fit(features, held_out.true), COVERAGE)
    peer.conformalize(features, held_out.true)
    peer_ranges = peer.predict_interval(predictions[["prediction"]].to_numpy())[1][..., 0]
    ranges = predictions[["prediction_low", "prediction_high"]].to_numpy()
    return {
        name: (labels.between(low, high).to_numpy(), high - low)
        for name, (low, high) in (("heldout", ranges.T), ("mapie", peer_ranges.T))
    }


def measure_sets(
    held_out: pd.DataFrame, predictions: pd.DataFrame, labels: pd.Series, classes: list
) -> dict:
    """Return (whether each row is covered, its set size) by method. MAPIE's sets can be empty."""
    features, new_features = (
        frame.filter(regex="^probability_").to_numpy() for frame in (held_out, predictions)
    )
    class_indices = pd.Index(classes).get_indexer(held_out.true)
    peer = SplitConformalClassifier(StoredClassifier().fit(features, class_indices), COVERAGE)
    peer_sets = peer.conformalize(features, class_indices).predict_set(new_features)[1][..., 0]
    sets = np.array([np.isin(classes, row) for row in predictions.prediction_set])
    is_true = labels.to_numpy()[:, None] == np.array(classes)
    return {
        name: ((is_in_set & is_true).any(axis=1), is_in_set.sum(axis=1))
        for name, is_in_set in (("heldout", sets), ("mapie", peer_sets))
    }


def measure_table(client: Client, directory: Path, target: str) -> dict:
    run = client.run(directory / "train.csv", target, studies=[{"kind": "search"}], progress=False)
    model = run.evaluate().champion
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        predictions = model.predict(directory / "test.csv", coverage=COVERAGE)
    held_out, labels = model.validation_predictions(), pd.read_csv(directory / "test.csv")[target]
    if classes := model.card()["classes"]:
        results = measure_sets(held_out, predictions, labels, classes)
        sort_keys = predictions.filter(regex="^probability_").max(axis=1)
    else:
        results = measure_ranges(held_out, predictions, labels)
        sort_keys = predictions.prediction
    quarters = np.array_split(np.argsort(sort_keys.to_numpy(), kind="stable"), 4)
    row = {"table": directory.name, "output": "sets" if classes else "ranges"}
    for name, (is_covered, _) in results.items():
        row[f"{name} coverage"] = f"{is_covered.mean():.1%}"
        row[f"{name} by quarter"] = " ".join(f"{is_covered[rows].mean():.0%}" for rows in quarters)
    return row | {
        "size / mapie": f"{results['heldout'][1].mean() / results['mapie'][1].mean():.3f}",
        "mapie empty": f"{np.mean(results['mapie'][1] == 0):.1%}",
        "warnings": len(caught),
    }


def main():
    panel_directory, names = Path(sys.argv[1]), sys.argv[2:]
    targets = pd.read_csv(panel_directory / "tables.csv", index_col="name").target
    with tempfile.TemporaryDirectory() as home, Client.local(home=home) as client:
        rows = [
            measure_table(client, panel_directory / name, targets[name])
            for name in names or targets.index
        ]
    print(pd.DataFrame(rows).sort_values("output", kind="stable").to_string(index=False))


if __name__ == "__main__":
    main()
