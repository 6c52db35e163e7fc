"""`heldout run` with no service and an empty home, against importing torch and scikit-learn."""

import os
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.interfaces import HELDOUT
from benchmarks.service import TRIAL_COUNT
from benchmarks.shapes import Shape
from benchmarks.timing import format_timings, time_call


def time_cold_run():
    with TemporaryDirectory() as directory:
        Shape(1_000, 12, 3).make_frame(1).to_csv(f"{directory}/table.csv", index=False)
        command = [HELDOUT, "run", "table.csv", "--target", "y"]
        options = {"cwd": directory, "env": os.environ | {"HELDOUT_HOME": f"{directory}/home"}}
        return time_call(lambda: subprocess.check_output(command, **options))[0]


def main():
    import_command = [sys.executable, "-c", "import torch, sklearn"]
    heldout_seconds = [time_cold_run() for _ in range(TRIAL_COUNT)]
    peer_seconds = [
        time_call(lambda: subprocess.check_call(import_command))[0] for _ in range(TRIAL_COUNT)
    ]
    print(
        "\ncold start: "
        f"{median(heldout_seconds) / median(peer_seconds):.1f} times the imports' time"
    )
    print(f"  heldout run, until it exits  {format_timings(heldout_seconds)}")
    print(f"  import torch, sklearn        {format_timings(peer_seconds)}")
