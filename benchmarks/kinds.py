"""Every study kind through HTTP, the client and the command, against a tuned replay of its fits.

The peer fits and scores the same models on as many rows, one process per core, without plots.
"""

import json
import multiprocessing
import subprocess
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import lightgbm
import numpy as np
import pandas as pd
from joblib import cpu_count
from scipy.linalg import lstsq
from sklearn import linear_model
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.interfaces import HELDOUT
from benchmarks.service import start_warm_service
from benchmarks.shapes import Shape
from benchmarks.stacks import train_tuned_mlp
from benchmarks.timing import time_call

SHAPES = [Shape(1_000, 12, 3), Shape(20_000, 24, 5, "collinear"), Shape(100_000, 10, 0)]
LINEAR, TREES = {"family": "linear"}, {"family": "boosted_trees", "rounds": 50, "patience": None}
MLP = {"family": "mlp", "hidden": [64, 64], "epochs": 8, "patience": None}
STUDIES = [
    {"kind": "baselines"},
    {"kind": "train", "model": MLP, "folds": 5},
    {"kind": "sweep", "model": TREES, "grid": {"leaves": [4, 15, 31, 63]}},
    {"kind": "learning_curve", "model": LINEAR | {"degree": 2}, "repeats": 3},
    {"kind": "compare", "models": {"plain": MLP, "decayed": MLP | {"weight_decay": 0.1}}},
    {"kind": "bias_variance", "model": LINEAR, "repeats": 100},
    {"kind": "double_descent"},
    {"kind": "leakage"},
    {"kind": "diagnosis"},
]


@cache
def load_arrays(file):
    frame = pd.read_csv(file)
    y = frame.pop("y")
    y = (y - y.mean()) / y.std() if y.dtype.kind == "f" else pd.factorize(y)[0]
    return frame.to_numpy(np.float32), np.asarray(y)


def build_estimator(row, is_regression):
    if row["family"] == "boosted_trees":
        estimator_class = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
        settings = {"n_estimators": row["rounds_run"], "num_leaves": row["leaves"]}
        return estimator_class(reg_lambda=row["l2"], n_jobs=1, verbosity=-1, **settings)
    c = row["C"] or 1e9
    if is_regression and row["penalty"] == "l1":
        return linear_model.Lasso(1 / (c * row["train_size"]), precompute=True)
    if is_regression:
        return linear_model.Ridge(1 / c)
    solver, l1_ratio = ("saga", 1) if row["penalty"] == "l1" else ("newton-cg", 0)
    return linear_model.LogisticRegression(alpha=1 / c, l1_ratio=l1_ratio, solver=solver)


def replay_fit(file, row):
    warnings.simplefilter("ignore")
    x, y = load_arrays(file)
    train_size, validation_slice = row["train_size"], slice(-int(0.15 * len(y)), None)
    if row["family"] == "mlp":
        width = int(row["hidden"].split("-")[0])
        train_tuned_mlp(
            (x[:train_size], y[:train_size]),
            (x[validation_slice], y[validation_slice]),
            width,
            0,
            row["epochs_run"],
            row["batch_size"],
        )
    elif row["family"] == "random_features":
        hidden_weights = np.random.default_rng(0).normal(size=(x.shape[1], row["width"]))
        targets = y[:train_size] if y.dtype.kind == "f" else np.eye(y.max() + 1)[y[:train_size]]
        weights = lstsq(
            np.maximum(x[:train_size] @ hidden_weights, 0), targets, lapack_driver="gelsy"
        )[0]
        np.maximum(x[validation_slice] @ hidden_weights, 0) @ weights
    elif row["family"] in ("linear", "boosted_trees"):
        polynomial_features, scaler = (
            PolynomialFeatures(row.get("degree") or 1, include_bias=False),
            StandardScaler(),
        )
        train = scaler.fit_transform(polynomial_features.fit_transform(x[:train_size]))
        model = build_estimator(row, y.dtype.kind == "f").fit(train, y[:train_size])
        (
            model.score(train, y[:train_size]),
            model.score(
                scaler.transform(polynomial_features.transform(x[validation_slice])),
                y[validation_slice],
            ),
        )


def run_via_http(http, file, study, seed):
    dataset = http.post("/v1/datasets", files={"file": file.read_bytes()}).json()["id"]
    spec = {"dataset": dataset, "target": "y", "seed": seed, "studies": [study]}
    run = http.post("/v1/runs", json=spec).raise_for_status().json()
    while http.get(f"/v1/runs/{run['id']}").json()["state"] in ("queued", "running"):
        time.sleep(0.03)
    return run["id"]


def run_via_cli(url, file, study, seed):
    flags = [f"--set=studies={json.dumps([study])}", f"--seed={seed}", f"--url={url}"]
    subprocess.check_output([HELDOUT, "run", file, "--target=y", *flags], cwd=file.parent)


def measure_study(client, http, pool, file, study):
    http_seconds, run_id = time_call(lambda: run_via_http(http, file, study, 1))
    client_seconds = time_call(
        lambda: client.run(file, "y", studies=[study], seed=2, progress=False)
    )[0]
    cli_seconds = time_call(lambda: run_via_cli(client.url, file, study, 3))[0]
    rows = [model["row"] for model in client.connection.fetch_items("/v1/models", run_id=run_id)]
    rows.sort(key=lambda row: -row["seconds"])
    peer_seconds = time_call(lambda: list(pool.map(partial(replay_fit, file), rows)))[0]
    times = " | ".join(
        f"{seconds:.2f}" for seconds in (http_seconds, client_seconds, cli_seconds, peer_seconds)
    )
    return f"{len(rows)} | {times} | {peer_seconds / http_seconds:.1f}", client.get_run(run_id)


def main():
    spawn_context = multiprocessing.get_context("spawn")
    with (
        start_warm_service("iris") as client,
        httpx.Client(base_url=client.url, timeout=600, trust_env=False) as http,
        ProcessPoolExecutor(cpu_count(), spawn_context, limit_threads) as pool,
        TemporaryDirectory() as directory,
    ):
        for index, shape in enumerate(SHAPES):
            shape.make_frame(1).to_csv(file := Path(directory, f"{index}.csv"), index=False)
            warm_up_row = MLP | {"hidden": "8", "train_size": 500, "epochs_run": 9, "batch_size": 8}
            list(pool.map(partial(replay_fit, file), [warm_up_row] * 4 * cpu_count()))
            print(f"\n{shape}\n| Kind | Fits | HTTP | Client | Command | Peer | Ratio |")
            for study in STUDIES:
                table_cells, run = measure_study(client, http, pool, file, study)
                print(f"| `{study['kind']}` | {table_cells} |", flush=True)
            print(f"test evaluation {time_call(run.evaluate)[0]:.2f} s", end="; ")
            print(f"report {time_call(run.report)[0]:.2f} s")


def limit_threads():
    threadpool_limits(1)
