"""A five-point L2 path on Fashion-MNIST, against scikit-learn at the same objective."""

import warnings

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from benchmarks.linear_peers import OBJECTIVE_TOLERANCE
from benchmarks.service import start_warm_service, time_runs
from benchmarks.timing import time_call
from heldout_core.data.catalog import CATALOG
from heldout_core.settings import Settings

C_VALUES = [0.0001, 0.001, 0.01, 0.1, 1]
STUDY = {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": C_VALUES}}


def time_scikit_learn(x, y, objectives):
    """Newton-CG in single precision on all cores. Fits above the objective are not counted."""
    centered_x, total_seconds = (x - x.mean(axis=0)).astype(np.float32), 0
    warm_start_state = {}
    for c, objective in zip(C_VALUES, objectives, strict=True):
        for tolerance in 1e-4, 1e-5, 1e-6:
            model = LogisticRegression(
                alpha=1 / c, solver="newton-cg", tol=tolerance, warm_start=True
            )
            vars(model).update(warm_start_state)
            seconds = time_call(lambda model=model: model.fit(centered_x, y))[0]
            weights = model.coef_.astype(float)
            loss = -log_softmax(centered_x @ weights.T + model.intercept_, axis=1)[range(len(y)), y]
            if (
                loss.mean() + np.square(weights).sum() / (2 * c * len(y))
                <= (1 + OBJECTIVE_TOLERANCE) * objective
            ):
                break
        total_seconds, warm_start_state = (
            total_seconds + seconds,
            {"coef_": model.coef_, "intercept_": model.intercept_},
        )
    return total_seconds


def main():
    warnings.simplefilter("ignore")
    spec = {"dataset": "fashion-mnist", "split": {"validation": 0.1}, "studies": [STUDY]}
    with start_warm_service("fashion-mnist") as client:
        [seconds], [results] = time_runs(client, spec, 1)
        rows = results["studies"]["sweep"]["rows"]
        validation_indices = (
            client.get_model(rows[0]["model_id"]).validation_predictions()["row"] - 1
        )
    assert all(row["converged"] for row in rows)
    images = CATALOG["fashion-mnist"].load(Settings())
    train_indices = np.setdiff1d(np.arange(images.train_images), validation_indices)
    x, y = images.values[train_indices] / 255, images.labels[train_indices]
    peer_seconds = time_scikit_learn(x, y, [row["objective"] for row in rows])
    heldout_seconds = sum(row["seconds"] for row in rows)
    print(
        "\nL2 path on Fashion-MNIST: "
        f"{peer_seconds / heldout_seconds:.1f} times as fast as scikit-learn"
    )
    print(
        f"  Heldout {heldout_seconds:.1f} s ({seconds:.1f} s end to end); "
        f"scikit-learn {peer_seconds:.1f} s"
    )
