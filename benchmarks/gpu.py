"""The network trainer alone on a GPU: against two GPU peers, and against one CPU core.

It imports no service, so that it runs on GPU images with an older Python.
"""

import time
from itertools import pairwise
from statistics import fmean, median

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from heldout_core.models.base import Examples, ProblemSize, TrainingContext, TrainingJob
from heldout_core.models.mlp.cost import MlpCost
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.mlp.trainer import train_stack

TRIAL_COUNT, EPOCH_COUNT, CLASS_COUNT, BATCH_SIZE = 3, 10, 7, 128
NETWORK_COUNT, TIMED_SINGLE_NETWORK_COUNT = 100, 4
# Networks, rows, columns and hidden widths.
DEVICE_CASES = [
    (1, 300, 16, [16]),
    (1, 10_000, 16, [16]),
    (1, 10_000, 16, [128, 128]),
    (5, 1_000, 16, [128, 128]),
    (25, 300, 16, [16]),
    (25, 10_000, 16, [16]),
    (25, 10_000, 16, [128, 128]),
    (1, 50_000, 784, [512, 256]),
]


def make_examples(row_count, column_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(row_count + row_count // 5, column_count)).astype(np.float32)
    noise = rng.normal(size=(len(features), CLASS_COUNT))
    labels = (features[:, :CLASS_COUNT] + noise).argmax(axis=1)
    return [Examples(features[rows], labels[rows]) for rows in np.s_[:row_count, row_count:]]


def time_trials(function, *arguments):
    """Return the median seconds after one call that warms up, and the last result."""
    seconds = []
    for _ in range(TRIAL_COUNT + 1):
        started_at = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - started_at)
    return median(seconds[1:]), result


def train_with_heldout(model, network_count, examples, device):
    jobs = [TrainingJob(model, seed, *examples) for seed in range(network_count)]
    results = dict(train_stack(jobs, TrainingContext(CLASS_COUNT, device)))
    return fmean(result.history[-1]["eval_loss"] for result in results.values())


def copy_to_gpu(examples):
    return [
        torch.tensor(array).cuda() for part in examples for array in (part.features, part.labels)
    ]


def train_single_networks(model, network_count, examples):
    """A loop over tensors on the device, with a fused optimizer."""
    x, y, x_val, y_val = copy_to_gpu(examples)
    losses = []
    for _ in range(network_count):
        layers = []
        for shape in pairwise([x.shape[1], *model.hidden]):
            layers += [
                nn.Linear(*shape),
                nn.ReLU(),
                *[nn.Dropout(model.dropout)] * bool(model.dropout),
            ]
        network = nn.Sequential(*layers, nn.Linear(model.hidden[-1], CLASS_COUNT)).cuda()
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0, fused=True)
        for _ in range(EPOCH_COUNT):
            network.train()
            order = torch.randperm(len(y), device="cuda")
            for batch, labels in zip(
                x[order].split(BATCH_SIZE), y[order].split(BATCH_SIZE), strict=True
            ):
                optimizer.zero_grad()
                cross_entropy(network(batch), labels).backward()
                optimizer.step()
            with torch.no_grad():
                loss = cross_entropy(network.eval()(x_val), y_val).item()
        losses.append(loss)
    return fmean(losses)


def train_batched_ensemble(model, network_count, examples):
    """Batched products under autograd, with a fused optimizer. Each network has its own batches."""
    x, y, x_val, y_val = copy_to_gpu(examples)
    layers = [
        [
            torch.empty(network_count, row_count, width, device="cuda")
            .uniform_(-(input_count**-0.5), input_count**-0.5)
            .requires_grad_()
            for row_count in (1, input_count)
        ]
        for input_count, width in pairwise([x.shape[1], *model.hidden, CLASS_COUNT])
    ]

    def compute_loss(activations, labels, dropout):
        for bias, weight in layers[:-1]:
            activations = torch.baddbmm(bias, activations, weight).relu_()
            activations = nn.functional.dropout(activations, dropout) if dropout else activations
        logits = torch.baddbmm(layers[-1][0], activations, layers[-1][1])
        return cross_entropy(logits.flatten(0, 1), labels.flatten())

    parameters = [parameter for layer in layers for parameter in layer]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0, fused=True)
    for _ in range(EPOCH_COUNT):
        orders = torch.rand(network_count, len(y), device="cuda").argsort(1)
        for rows in orders.split(BATCH_SIZE, 1):
            optimizer.zero_grad()
            (network_count * compute_loss(x[rows], y[rows], model.dropout)).backward()
            optimizer.step()
        with torch.no_grad():
            shape = network_count, -1
            loss = compute_loss(x_val.expand(*shape, -1), y_val.expand(shape), 0).item()
    return loss


def compare_with_peers():
    examples = make_examples(10_000, 16)
    for hidden, dropout in ([32, 32], 0), ([128, 128], 0), ([128, 128], 0.1):
        model = MlpSpec(hidden=hidden, dropout=dropout, epochs=EPOCH_COUNT, patience=None)
        seconds, loss = time_trials(train_with_heldout, model, NETWORK_COUNT, examples, "cuda")
        print(f"{NETWORK_COUNT} x {hidden}, dropout {dropout}: {seconds:.3f} s, loss {loss:.4f}")
        for name, train, network_count in (
            ("loop over single networks", train_single_networks, TIMED_SINGLE_NETWORK_COUNT),
            ("eager batched ensemble", train_batched_ensemble, NETWORK_COUNT),
        ):
            peer_seconds, loss = time_trials(train, model, network_count, examples)
            speedup = peer_seconds * NETWORK_COUNT / network_count / seconds
            print(f"  {speedup:.1f} times as fast as the {name}, whose loss is {loss:.4f}")


def compare_devices():
    for network_count, row_count, column_count, hidden in DEVICE_CASES:
        model = MlpSpec(hidden=hidden, epochs=EPOCH_COUNT, patience=EPOCH_COUNT)
        examples = make_examples(row_count, column_count)
        cost = MlpCost(model, ProblemSize(row_count, column_count, CLASS_COUNT))
        estimates = {
            "cpu": network_count * cost.estimate_seconds(),
            "cuda": cost.estimate_gpu_seconds(network_count),
        }
        print(f"{network_count} x {hidden} on {row_count:,} x {column_count}")
        for device, estimate in estimates.items():
            seconds, loss = time_trials(train_with_heldout, model, network_count, examples, device)
            print(f"  {device}: {seconds:.3f} s, estimated {estimate:.3f} s, loss {loss:.4f}")


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    compare_with_peers()
    compare_devices()


if __name__ == "__main__":
    main()
