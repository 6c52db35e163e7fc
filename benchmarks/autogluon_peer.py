"""AutoGluon's results on a panel, as the CSV that `benchmarks.panel` reads.

python benchmarks/autogluon_peer.py PANEL autogluon|autogluon_bagged [TABLE ...]

Run it in its own environment, with `autogluon.tabular[lightgbm,catboost,xgboost,fastai]`, and with
OMP_NUM_THREADS=1.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from autogluon.tabular import TabularPredictor

FIT_OPTIONS = {
    "autogluon": {},
    "autogluon_bagged": {
        "num_bag_folds": 5,
        "ag_args_ensemble": {"fold_fitting_strategy": "sequential_local"},
    },
}
PREDICTED_ROW_COUNT, SINGLE_ROW_CALL_COUNT = 100_000, 9


def time_prediction(predictor, frame):
    start_time = time.perf_counter()
    predictor.predict(frame)
    return time.perf_counter() - start_time


def measure_table(directory, table, peer, model_directory):
    train, test = (pd.read_csv(directory / f"{part}.csv") for part in ("train", "test"))
    problem_type, metric = "regression", "root_mean_squared_error"
    if table.task == "classification":
        is_binary = train[table.target].nunique() == 2
        problem_type, metric = "binary" if is_binary else "multiclass", "log_loss"
    start_seconds = sum(os.times()[:4])
    predictor = TabularPredictor(table.target, problem_type, metric, model_directory, verbosity=0)
    predictor.fit(train, num_cpus=1, **FIT_OPTIONS[peer])
    result = {"cpu_seconds": sum(os.times()[:4]) - start_seconds}
    result["error"] = -predictor.evaluate(test, auxiliary_metrics=False)[metric]
    if peer == "autogluon":
        predictor.persist()
        features = test.drop(columns=table.target)
        result["one_row_seconds"] = statistics.median(
            time_prediction(predictor, features[:1]) for _ in range(SINGLE_ROW_CALL_COUNT)
        )
        sample = features.sample(PREDICTED_ROW_COUNT, replace=True, ignore_index=True)
        result["many_rows_seconds"] = time_prediction(predictor, sample)
    return result


def main():
    panel, peer, *names = sys.argv[1:]
    tables = pd.read_csv(Path(panel, "tables.csv")).set_index("name")
    for index, name in enumerate(names or tables.index):
        with tempfile.TemporaryDirectory() as model_directory:
            result = measure_table(Path(panel, name), tables.loc[name], peer, model_directory)
        row = pd.DataFrame([{"table": name, "peer": peer} | result])
        print(row.to_csv(header=index == 0, index=False), end="", flush=True)


if __name__ == "__main__":
    main()
