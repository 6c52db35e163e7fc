"""The Fashion-MNIST study through the service, against the plain script."""

from statistics import median

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from benchmarks.service import (
    CORE_COUNT,
    get_peak_memory_gigabytes,
    load_example,
    start_warm_service,
    time_runs,
)
from benchmarks.timing import format_timings, time_call, time_with_best_thread_count
from heldout_core import parallel
from heldout_core.data.catalog import CATALOG
from heldout_core.models.base import Examples, TrainingContext, TrainingJob
from heldout_core.models.mlp.model import MlpModel
from heldout_core.models.mlp.products import multiply_batched
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.settings import Settings

# Ten epochs. The first layer has no gradient in its inputs, and validation has none at all.
MULTIPLICATION_COUNT = 10 * (54_000 * (2 * 784 + 3 * 10) + 6_000 * (784 + 10)) * 256


class LoadedImages(datasets.FashionMNIST):
    """torchvision's own data set class, on images that are already in memory."""

    def __init__(self, images):
        self.data = torch.tensor(images.pixels[: images.train_images])
        self.targets = torch.tensor(images.labels[: images.train_images])
        self.transform, self.target_transform = transforms.ToTensor(), None


def train_with_data_loader(images):
    """The study's loop over a DataLoader. Returns the last epoch's validation loss."""
    torch.manual_seed(42)
    train = DataLoader(Subset(images, range(54_000)), batch_size=256, shuffle=True)
    validation = DataLoader(Subset(images, range(54_000, 60_000)), batch_size=256)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    for layer in model[1], model[3]:
        nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(layer.bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        for x, y in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            losses = [
                nn.functional.cross_entropy(model(x), y, reduction="sum") for x, y in validation
            ]
    return sum(losses).item() / 6000


def measure_training_efficiency(images):
    """Return each trial's fraction of the peak float32 matmul rate, and that rate.

    A trial times only the trainer on in-memory pixels, including its validation passes.
    """
    features, labels = images.data.flatten(1).numpy(), images.targets.numpy()
    train, eval_set = (
        Examples(features[row_slice], labels[row_slice]) for row_slice in np.s_[:54_000, 54_000:]
    )
    job = TrainingJob(
        MlpSpec(**load_example("fashion-mnist")["studies"][0]["model"]), 0, train, eval_set
    )
    matrix, training_seconds, matmul_seconds = torch.randn(1, 2048, 2048), [], []
    with parallel.set_thread_count(CORE_COUNT):
        for _ in range(9):
            training_seconds.append(
                time_call(lambda: list(MlpModel.fit([job], TrainingContext(10))))[0]
            )
            matmul_seconds += [
                time_call(lambda: multiply_batched(matrix, matrix))[0] for _ in range(3)
            ]
    peak_rate = 2048**3 / min(matmul_seconds)
    return [MULTIPLICATION_COUNT / seconds / peak_rate for seconds in training_seconds], peak_rate


def main():
    with start_warm_service("fashion-mnist") as client:
        heldout_seconds, results = time_runs(client, load_example("fashion-mnist"))
        peak_memory_gigabytes = get_peak_memory_gigabytes()
    images = LoadedImages(CATALOG["fashion-mnist"].load(Settings()))
    peer_seconds, thread_count, loss = time_with_best_thread_count(
        lambda: train_with_data_loader(images)
    )
    losses = [result["studies"]["mlp"]["rows"][0]["validation_loss"] for result in results]
    print(
        "\nfashion-mnist: "
        f"{median(peer_seconds) / median(heldout_seconds):.1f} times as fast as the plain script"
    )
    print(
        f"  Heldout  {format_timings(heldout_seconds)}; "
        f"largest process {peak_memory_gigabytes:.2f} GB"
    )
    print(f"  plain    {format_timings(peer_seconds)} on {thread_count} thread(s)")
    print(f"  validation loss: Heldout {min(losses):.3f} to {max(losses):.3f}, plain {loss:.3f}")
    efficiencies, peak_rate = measure_training_efficiency(images)
    print(
        f"  training runs at {median(efficiencies):.0%} of {2e-9 * peak_rate:.0f} GFLOP/s; "
        "each try:"
    )
    print("   ", *(f"{efficiency:.0%}" for efficiency in efficiencies))
