"""The standard run and its search against AutoGluon, on real tables with test rows.

python -m benchmarks.panel PANEL PEER_RESULTS CASE [TABLE ...]

PANEL has `tables.csv` (name, target, task) and, for each table, NAME/train.csv and NAME/test.csv.
PEER_RESULTS is the output of `autogluon_peer.py` on the same machine. CASE is a key of CASES.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from threadpoolctl import threadpool_limits

from benchmarks.service import start_warm_service
from benchmarks.timing import time_call
from heldout import load_model
from heldout_core import limits

PREDICTED_ROW_COUNT = 100_000
CASES = {
    "search": ("autogluon", {"studies": [{"kind": "search"}]}),
    "standard": ("autogluon", {}),
    "largest": (
        "autogluon_bagged",
        {"studies": [{"kind": "search", "search_budget": limits.SEARCH_BUDGET}]},
    ),
}


def get_cpu_seconds():
    """Return the CPU time of this process and of all the service's processes."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def time_predictions(served_model, directory, table):
    """Time the exported model on DataFrames, as AutoGluon's is timed."""
    with tempfile.TemporaryDirectory() as export_directory:
        served_model.export(path := Path(export_directory, "model.safetensors"))
        model = load_model(path)
    features = pd.read_csv(directory / "test.csv").drop(columns=table.target)
    sample = features.sample(PREDICTED_ROW_COUNT, replace=True, ignore_index=True)
    with threadpool_limits(1):
        one_row_seconds = [time_call(lambda: model.predict(features[:1]))[0] for _ in range(9)]
        many_rows_seconds, _ = time_call(lambda: model.predict(sample))
    return {"one_row_seconds": np.median(one_row_seconds), "many_rows_seconds": many_rows_seconds}


def measure_table(client, directory, table, fields):
    start_cpu_seconds, start_time = get_cpu_seconds(), time.perf_counter()
    split = {"test_dataset": str(directory / "test.csv")}
    run = client.run(
        directory / "train.csv",
        table.target,
        task=table.task,
        split=split,
        progress=False,
        **fields,
    )
    costs = {
        "cpu_seconds": get_cpu_seconds() - start_cpu_seconds,
        "seconds": time.perf_counter() - start_time,
    }
    evaluation = run.evaluate()
    champion = evaluation.table().iloc[0]
    if fields == CASES["search"][1]:
        costs |= time_predictions(evaluation.champion, directory, table)
    metric = "rmse" if table.task == "regression" else "loss"
    return costs | {
        "family": champion.family,
        "error": champion[f"test_{metric}"],
        "validation_to_test": champion[f"validation_{metric}"] / champion[f"test_{metric}"],
    }


def main():
    panel, peer_file, case, *names = sys.argv[1:]
    peer_name, fields = CASES[case]
    peer = pd.read_csv(peer_file).query("peer == @peer_name").set_index("table")
    tables = pd.read_csv(Path(panel, "tables.csv")).set_index("name")
    rows = {}
    with start_warm_service("iris") as client:
        for name in names or [name for name in tables.index if name in peer.index]:
            rows[name] = measure_table(client, Path(panel, name), tables.loc[name], fields)
    results = pd.DataFrame.from_dict(rows, orient="index")
    results["error_ratio"] = results.error / peer.error
    for name in "cpu", "one_row", "many_rows":
        if (column := f"{name}_seconds") in results and column in peer:
            results[f"{name}_ratio"] = results[column] / peer[column]
    print(results.to_string(float_format="{:.4g}".format))
    for column in *results.filter(like="_ratio"), "validation_to_test":
        print(f"{column}: geometric mean {np.exp(np.log(results[column]).mean()):.3f}")
    print(f"tables won against {peer_name}: {(results.error_ratio < 1).sum()} of {len(results)}")


if __name__ == "__main__":
    main()
