"""A trained network as `torch.nn` modules, for users who continue in torch."""

import torch
from torch import Tensor, nn

from heldout_core.arrays import Arrays
from heldout_core.models.mlp.inference import FREQUENCY, NUMBER_COLUMNS, PHASE
from heldout_core.models.mlp.spec import MlpSpec

_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "silu": nn.SiLU}


class SmoothClip(nn.Module):
    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, features: Tensor) -> Tensor:
        return features / torch.hypot(torch.ones_like(features), features / self.limit)


class PeriodicEmbedding(nn.Module):
    """Appends sin(frequency · z + phase) for each number column z."""

    def __init__(self, parameters: Arrays) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor(parameters[NUMBER_COLUMNS]))
        self.frequency = nn.Parameter(torch.tensor(parameters[FREQUENCY]))
        self.phase = nn.Parameter(torch.tensor(parameters[PHASE]))

    def forward(self, features: Tensor) -> Tensor:
        angles = self.frequency * features[..., self.columns, None] + self.phase
        return torch.cat([features, angles.sin().flatten(-2)], -1)


def build_sequential(spec: MlpSpec, parameters: Arrays) -> nn.Sequential:
    """Return modules that map features (rows, columns) to the last layer's outputs."""
    network = nn.Sequential()
    if spec.input_clip is not None:
        network.append(SmoothClip(spec.input_clip))
    if FREQUENCY in parameters:
        network.append(PeriodicEmbedding(parameters))
    for layer in range(len(spec.hidden) + 1):
        if layer:
            network.append(_ACTIVATIONS[spec.activation]())
        output_count, input_count = parameters[f"{2 * layer}.weight"].shape
        linear = nn.Linear(input_count, output_count)
        linear.load_state_dict(
            {name: torch.tensor(parameters[f"{2 * layer}.{name}"]) for name in ("weight", "bias")}
        )
        network.append(linear)
    return network
