"""Predicting on a file against a scikit-learn pipeline, and on one row against GET /health."""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.service import TRIAL_COUNT, start_warm_service
from benchmarks.shapes import Shape
from benchmarks.timing import format_timings, time_call

TRAIN_ROW_COUNT, CALL_COUNT = 5_000, 300
MODELS = [
    ({"family": "linear"}, LogisticRegression()),
    ({"family": "mlp", "epochs": 3}, MLPClassifier((128, 128), tol=1, n_iter_no_change=1)),
    (
        {"family": "boosted_trees", "rounds": 100, "patience": None},
        HistGradientBoostingClassifier(),
    ),
]


def fit_pipeline(estimator, train):
    categorical_selector = make_column_selector(dtype_exclude="number")
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False), categorical_selector
    pipeline = make_pipeline(
        make_column_transformer(encoder, remainder=StandardScaler()), estimator
    )
    return pipeline.fit(train.drop(columns="y"), train.y)


def predict_with_pipeline(pipeline, file, output_path):
    probabilities = pd.DataFrame(
        pipeline.predict_proba(pd.read_csv(file)), columns=pipeline.classes_
    )
    probabilities.assign(
        prediction=pipeline.classes_[probabilities.to_numpy().argmax(axis=1)]
    ).to_csv(output_path)


def predict_via_http(http, url, file, output_path):
    response = http.post(url, params={"format": "csv"}, files={"file": file.read_bytes()})
    output_path.write_bytes(response.raise_for_status().content)


def compare_prediction_times(client, http, directory, frame, model, estimator):
    train, file, output_path = frame[:TRAIN_ROW_COUNT], directory / "new.csv", directory / "out.csv"
    run = client.run(train, "y", studies=[{"kind": "train", "model": model}], progress=False)
    url, pipeline = (
        f"/v1/models/{run.evaluate().champion.id}/predictions",
        fit_pipeline(estimator, train),
    )
    heldout_seconds = [
        time_call(lambda: predict_via_http(http, url, file, output_path))[0]
        for _ in range(TRIAL_COUNT)
    ]
    peer_seconds = [
        time_call(lambda: predict_with_pipeline(pipeline, file, output_path))[0]
        for _ in range(TRIAL_COUNT)
    ]
    single_row_body = {"rows": frame[:1].to_dict("records")}
    single_row_seconds, health_seconds = (
        median(time_call(lambda call=call: call().raise_for_status())[0] for _ in range(CALL_COUNT))
        for call in (lambda: http.post(url, json=single_row_body), lambda: http.get("/health"))
    )
    print(
        f"  {model['family']}: "
        f"{median(heldout_seconds) / median(peer_seconds):.2f} times the script's time"
    )
    print(f"    Heldout {format_timings(heldout_seconds)}; script {format_timings(peer_seconds)}")
    print(
        f"    one row {single_row_seconds * 1000:.1f} ms, "
        f"{single_row_seconds / health_seconds:.1f} times GET /health"
    )


def main():
    with (
        start_warm_service("iris") as client,
        httpx.Client(base_url=client.url, timeout=600, trust_env=False) as http,
        TemporaryDirectory() as directory,
    ):
        for features in "independent", "categorical":
            frame = Shape(TRAIN_ROW_COUNT + 100_000, 20, 3, features).make_frame(1)
            frame[TRAIN_ROW_COUNT:].drop(columns="y").to_csv(f"{directory}/new.csv", index=False)
            print(f"\npredicting 100,000 rows of 20 {features} columns")
            for model, estimator in MODELS:
                compare_prediction_times(client, http, Path(directory), frame, model, estimator)
