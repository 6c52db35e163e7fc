"""The Fashion-MNIST example with `cnn` through the service, against a plain PyTorch script.

Each side runs once, on all cores, and its time includes scoring the test images.
"""

import math

import torch
from torch import nn

from benchmarks.service import CORE_COUNT, load_example, start_warm_service
from benchmarks.timing import time_call
from heldout_core.data.catalog import CATALOG
from heldout_core.settings import Settings

TARGET_ACCURACY = 0.935
PLAIN_EPOCH_COUNT, PLAIN_BATCH_SIZE, PLAIN_LEARNING_RATE = 8, 128, 0.003


def build_plain_block(input_channels, output_channels):
    convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


def train_plain_network(images, labels, epoch_count):
    """Four convolutions in float32, with horizontal flips, AdamW and a one-cycle schedule."""
    torch.manual_seed(42)
    network = nn.Sequential(
        build_plain_block(1, 24),
        build_plain_block(24, 48),
        nn.MaxPool2d(2),
        build_plain_block(48, 48),
        build_plain_block(48, 96),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(96 * 7 * 7, 10),
    )
    optimizer = torch.optim.AdamW(network.parameters())
    update_count = epoch_count * math.ceil(len(labels) / PLAIN_BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, PLAIN_LEARNING_RATE, update_count)
    for _ in range(epoch_count):
        for rows in torch.randperm(len(labels)).split(PLAIN_BATCH_SIZE):
            batch, is_flipped = images[rows], torch.rand(len(rows), 1, 1, 1) < 0.5
            outputs = network(torch.where(is_flipped, batch.flip(3), batch))
            optimizer.zero_grad()
            nn.functional.cross_entropy(outputs, labels[rows]).backward()
            optimizer.step()
            scheduler.step()
    return network.eval()


def run_plain_script(dataset, train_size, epoch_count):
    """Return the test accuracy."""
    images = torch.tensor(dataset.pixels)[:, None] / 255
    labels, test_start = torch.tensor(dataset.labels).long(), dataset.train_images
    images = (images - images[:train_size].mean()) / images[:train_size].std()
    network = train_plain_network(images[:train_size], labels[:train_size], epoch_count)
    with torch.no_grad():
        outputs = [network(batch) for batch in images[test_start:].split(PLAIN_BATCH_SIZE)]
    return (torch.cat(outputs).argmax(1) == labels[test_start:]).float().mean().item()


def run_example(client, spec):
    """Return the model's result row and its test accuracy."""
    run = client.get_run(client.submit(spec)["id"]).wait(progress=False)
    [row] = run.results()["studies"]["cnn"]["rows"]
    return row, run.evaluate().answer["rows"][0]["test_accuracy"]


def main(spec=None, plain_epoch_count=PLAIN_EPOCH_COUNT):
    spec = spec or load_example("fashion-mnist-cnn")
    with start_warm_service("fashion-mnist") as client:
        seconds, (row, accuracy) = time_call(lambda: run_example(client, spec))
    print(
        f"\ncnn\n  Heldout  {seconds:.0f} s, of which the fit {row['seconds']:.0f} s; accuracy "
        f"{accuracy:.2%} on test and {row['validation_accuracy']:.2%} on validation images"
    )
    dataset = CATALOG["fashion-mnist"].load(Settings())
    torch.set_num_threads(CORE_COUNT)
    plain_seconds, plain_accuracy = time_call(
        lambda: run_plain_script(dataset, row["train_size"], plain_epoch_count)
    )
    print(f"  plain    {plain_seconds:.0f} s; accuracy {plain_accuracy:.2%} on test images")
    print(
        f"  Heldout takes {seconds / plain_seconds:.2f} of the plain script's time "
        f"(target: 0.5, with {TARGET_ACCURACY:.1%} on test images)"
    )
