"""The standard run on millions of rows of 30 columns, against default LightGBM on the same rows.

`python -m benchmarks.million_rows 10 parquet` takes ten million rows. The other format is `csv`.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from sklearn.metrics import log_loss

from benchmarks.service import start_warm_service, track_peak_memory
from benchmarks.timing import time_call

TEST_FRACTION, COLUMN_COUNT = 0.15, 30
WRITERS = {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}


def make_table(row_count):
    """Return two classes whose log odds have steps, interactions and linear terms."""
    generator = np.random.default_rng(1)
    x = generator.normal(size=(COLUMN_COUNT, row_count))
    x.round(4, out=x)
    log_odds = x[0] * x[1] + np.sin(2 * x[2]) + (x[3] > 0.5) * x[4]
    log_odds += generator.normal(0, 0.3, 10) @ x[5:15]
    labels = log_odds + generator.logistic(size=row_count) > 0
    return pa.table({f"x{index}": column for index, column in enumerate(x)} | {"y": labels})


def run_heldout(file):
    with start_warm_service("iris") as client, track_peak_memory() as peak_gigabytes:
        upload_seconds, dataset = time_call(lambda: client.upload(file)["id"])
        run_seconds, run = time_call(lambda: client.run(dataset, "y", progress=False))
        test_seconds, evaluation = time_call(run.evaluate)
    champion = evaluation.table().iloc[0]
    print(
        f"Heldout: {upload_seconds:.1f} s to upload, {run_seconds:.1f} s to run, "
        f"{test_seconds:.1f} s to test; {champion['family']}"
    )
    print(", ".join(f"{name} {value:.1f} GB" for name, value in peak_gigabytes.items()))
    return champion["test_loss"]


def main(million_count="1", file_format="parquet"):
    row_count = round(1e6 * float(million_count))
    with TemporaryDirectory() as directory:
        file = Path(directory, f"table.{file_format}")
        WRITERS[file_format](make_table(row_count), file)
        loss = run_heldout(file)
    # The rows are independent, so the peer's test rows are a sample like Heldout's.
    frame, test_row_count = make_table(row_count).to_pandas(), round(TEST_FRACTION * row_count)
    labels, peer = frame.pop("y"), lightgbm.LGBMClassifier(verbosity=-1)
    peer_seconds, _ = time_call(lambda: peer.fit(frame[test_row_count:], labels[test_row_count:]))
    peer_loss = log_loss(labels[:test_row_count], peer.predict_proba(frame[:test_row_count]))
    print(f"LightGBM: {peer_seconds:.1f} s to fit")
    print(f"Test loss {loss:.4f}, {loss / peer_loss:.3f} times LightGBM's")


if __name__ == "__main__":
    main(*sys.argv[1:])
