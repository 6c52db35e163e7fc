"""What the client and the command add to a run through raw HTTP, on a warm service."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import httpx
from sklearn.datasets import load_digits

from benchmarks.service import TRIAL_COUNT, start_warm_service
from benchmarks.timing import format_timings, time_call

HELDOUT = Path(sys.executable).with_name("heldout")


def run_via_http(http: httpx.Client, file: Path, seed: int) -> None:
    dataset = http.post("/v1/datasets", files={"file": file.read_bytes()}).json()["id"]
    spec = {"dataset": dataset, "target": "target", "seed": seed}
    path = http.post("/v1/runs", json=spec).raise_for_status().headers["Location"]
    while http.get(path).json()["state"] in ("queued", "running"):
        time.sleep(0.05)
    http.get(f"{path}/results").raise_for_status()


def run_via_cli(url: str, file: Path, seed: int) -> None:
    """This also starts Python, prints the tables, and saves the report and the plots."""
    command = [HELDOUT, "run", file, "--target", "target", "--seed", str(seed), "--url", url]
    subprocess.run(command, cwd=file.parent, check=True, stdout=subprocess.DEVNULL)


def time_client_import() -> float:
    code = "import time; t = time.perf_counter(); import heldout; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        start_warm_service("digits") as client,
        httpx.Client(base_url=client.url, timeout=600, trust_env=False) as http,
    ):
        load_digits(as_frame=True).frame.to_csv(file := Path(directory, "digits.csv"), index=False)
        interfaces = {
            "raw HTTP": lambda seed: run_via_http(http, file, seed),
            "client": lambda seed: client.run(file, "target", seed=seed, progress=False).table(),
            "command": lambda seed: run_via_cli(client.url, file, seed),
        }
        run_via_http(http, file, 0)
        # The interfaces alternate with the same seeds, so that they run the same fits.
        trials = [
            {
                name: time_call(partial(run_interface, seed))[0]
                for name, run_interface in interfaces.items()
            }
            for seed in range(1, TRIAL_COUNT + 1)
        ]
    print("\nThe standard run on digits, from a CSV file to the results")
    for name in interfaces:
        overhead_seconds = median(trial[name] - trial["raw HTTP"] for trial in trials)
        overhead_text = (
            "" if name == "raw HTTP" else f"; {overhead_seconds:+.2f} s against raw HTTP"
        )
        print(f"  {name:9}{format_timings([trial[name] for trial in trials])}{overhead_text}")
    print(
        "  importing the client: "
        f"{format_timings([time_client_import() for _ in range(TRIAL_COUNT)])}"
    )
