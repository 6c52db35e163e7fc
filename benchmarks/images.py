"""A default run on photographs through the service, against the backbone's plain forward pass.

    python -m benchmarks.images [SOURCE ...]

Each SOURCE is a zip or a directory of images, or the name of a zip in `images/` of a directory in
HELDOUT_DATASETS. A run's time includes the upload, but not the download of the weights.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.service import CORE_COUNT, start_warm_service
from benchmarks.timing import time_call
from heldout_core.settings import Settings

BACKBONE, INPUT_SIZE, PLAIN_BATCH_SIZE = "facebook/dinov2-small", 224, 16
TARGET_RATIO, TARGET_OVERHEAD_SECONDS = 1.25, 20


def find_source(name):
    paths = [directory / "images" / f"{name}.zip" for directory in Settings().dataset_directories]
    return next((path for path in (Path(name), *paths) if path.exists()), None)


def time_forward_pass(network, image_count):
    """Float32 on all cores, without decoding. The time does not depend on the pixels' values."""
    torch.set_num_threads(CORE_COUNT)
    batch = torch.randn(PLAIN_BATCH_SIZE, 3, INPUT_SIZE, INPUT_SIZE)
    sizes = np.diff([*range(0, image_count, PLAIN_BATCH_SIZE), image_count])
    with torch.inference_mode():
        network(batch)
        return time_call(lambda: [network(batch[:size]).pooler_output for size in sizes])[0]


def time_run(client, path):
    """Return the run, its seconds, and the number of embeddings that it computed."""
    seconds, run = time_call(lambda: client.run(path, progress=False))
    progress = run.status()["progress"]
    return run, seconds, progress["images_done"] - progress["images_reused"]


def measure_source(path, network):
    with start_warm_service("iris") as client:
        run, seconds, image_count = time_run(client, path)
        if BACKBONE not in {*run.table("baselines").image_encoder}:
            raise SystemExit(f"The run did not use {BACKBONE}. Check HELDOUT_BACKBONES.")
        _, second_seconds, second_count = time_run(client, path)
        row = run.best_model().row()
        test_accuracy = run.evaluate().answer["rows"][0]["test_accuracy"]
    plain_seconds = time_forward_pass(network, image_count)
    target_seconds = TARGET_RATIO * plain_seconds + TARGET_OVERHEAD_SECONDS
    print(
        f"\n{path.name}: {image_count:,} distinct images, {BACKBONE}\n"
        f"  accuracy    {row['validation_accuracy']:.1%} on validation and {test_accuracy:.1%} on "
        f"test images ({row['family']})\n"
        f"  plain       {plain_seconds:.1f} s for the forward pass alone\n"
        f"  first run   {seconds:.1f} s (target: {TARGET_RATIO} x plain + "
        f"{TARGET_OVERHEAD_SECONDS} s = {target_seconds:.1f} s)\n"
        f"  second run  {second_seconds:.1f} s, {second_count:,} embeddings computed (target: 0)"
    )


def main(*names):
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModel.from_pretrained(BACKBONE, dtype=torch.float32).eval()
    for name in names or ["trashnet"]:
        if path := find_source(name):
            measure_source(path, network)
        else:
            print(f"{name} is no path, and images/{name}.zip is not in HELDOUT_DATASETS")


if __name__ == "__main__":
    main(*sys.argv[1:])
