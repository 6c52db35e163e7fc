"""A convolutional network as a torch module."""

import math
from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn

from heldout_core.arrays import Floats
from heldout_core.models.cnn.architecture import BATCH_NORM_EPSILON, Architecture, Block

MAX_STATISTICS_IMAGES = 2000


class ConvolutionalNetwork(nn.Module):
    def __init__(self, architecture: Architecture, class_count: int, momentum: float = 0.1) -> None:
        """`momentum` is the weight of a batch in the running normalization statistics."""
        super().__init__()
        channel_count = architecture.blocks[0].input_channels
        self.pixel_means = nn.Buffer(torch.zeros(channel_count))
        self.pixel_factors = nn.Buffer(torch.ones(channel_count))
        self.blocks = nn.Sequential(
            *(_build_block(block, momentum) for block in architecture.blocks)
        )
        if architecture.head_pool_size != (1, 1):
            self.blocks.append(nn.AvgPool2d(architecture.head_pool_size))
        self.head = nn.Linear(architecture.head_input_count, class_count or 1)

    def forward(self, images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Map pixels from 0 to 255 (rows, height, width, channels) to outputs (rows, outputs).

        The blocks compute in `dtype`. The head is float32, since bfloat16 has only three digits.
        """
        inputs = ((images - self.pixel_means) * self.pixel_factors).permute(0, 3, 1, 2)
        with torch.autocast(
            images.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False
        ):
            activations = self.blocks(inputs)
        outputs: Tensor = self.head(activations.permute(0, 2, 3, 1).flatten(1).float())
        return outputs

    def list_weights(self) -> list[nn.Parameter]:
        """Return the weights of the convolutions in order, then that of the head."""
        return [parameter for parameter in self.parameters() if parameter.ndim > 1]

    @torch.no_grad()
    def initialize(self, images: Floats, generator: np.random.Generator) -> None:
        """Fit the input standardization to `images`, and draw weights as `nn.Conv2d` does."""
        sample = images[:: len(images) // MAX_STATISTICS_IMAGES + 1]
        pixels = sample.reshape(-1, images.shape[3])
        deviations = pixels.std(axis=0)
        self.pixel_means.copy_(torch.tensor(pixels.mean(axis=0)))
        self.pixel_factors.copy_(torch.tensor(1 / np.where(deviations > 0, deviations, 1)))
        for weight in self.list_weights():
            bound = 1 / math.sqrt(weight[0].numel())
            weight.copy_(torch.tensor(generator.uniform(-bound, bound, weight.shape)))
        self.head.bias.zero_()


def _build_block(block: Block, momentum: float) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["convolution"] = nn.Conv2d(
        block.input_channels,
        block.output_channels,
        block.kernel_size,
        block.stride,
        padding=1,
        bias=False,
    )
    if block.pool_size > 1:
        layers["pooling"] = nn.MaxPool2d(block.pool_size)
    layers["normalization"] = nn.BatchNorm2d(block.output_channels, BATCH_NORM_EPSILON, momentum)
    layers["activation"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)
