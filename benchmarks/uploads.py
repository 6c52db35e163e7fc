"""Uploads of CSV and Parquet files through the client, against pandas' readers.

Each trial has a table that the service has not seen.
"""

from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.service import CORE_COUNT, start_warm_service
from benchmarks.shapes import Shape, write_csv
from benchmarks.timing import time_call

TRIAL_COUNT = 3
SHAPES = [Shape(100_000, 19, 2), Shape(1_000_000, 19, 2), Shape(500_000, 25, 2, "categorical")]
FORMATS = {
    "csv": (write_csv, pd.read_csv),
    "parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
}


def time_reading(read_file, file, thread_count):
    options = {"use_threads": thread_count > 1} if read_file is pd.read_parquet else {}
    with pd.option_context("mode.max_threads", thread_count):
        return time_call(lambda: read_file(file, **options))[0]


def time_trial(client, frame, file_format):
    """Return the seconds of the upload, and of pandas on one thread and on all."""
    write_file, read_file = FORMATS[file_format]
    with TemporaryDirectory() as directory:
        write_file(frame, file := f"{directory}/table.{file_format}")
        upload_seconds, _ = time_call(lambda: client.upload(file))
        return upload_seconds, *(time_reading(read_file, file, count) for count in (1, CORE_COUNT))


def main():
    print("\n| Table | Format | Upload | pandas, one thread | Ratio | All threads | Ratio |")
    with start_warm_service("iris") as client:
        for shape in SHAPES:
            for format_index, file_format in enumerate(FORMATS):
                seeds = range(format_index * TRIAL_COUNT, (format_index + 1) * TRIAL_COUNT)
                trials = [time_trial(client, shape.make_frame(seed), file_format) for seed in seeds]
                seconds, *peer_seconds = map(median, zip(*trials, strict=True))
                peers = " | ".join(f"{peer:.2f} s | {seconds / peer:.1f}" for peer in peer_seconds)
                print(f"| {shape} | {file_format} | {seconds:.2f} s | {peers} |")


if __name__ == "__main__":
    main()
