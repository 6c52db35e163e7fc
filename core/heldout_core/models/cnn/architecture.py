"""The layers of a convolutional network and their sizes, for training, prediction and costs."""

from dataclasses import dataclass
from typing import Self

from heldout_core.models.base import ImageShape
from heldout_core.models.cnn.spec import CnnSpec

FIRST_STAGE_SIDE = 16
MIN_POOLED_SIDE = 4
MAX_HEAD_SIDE = 4
BATCH_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Block:
    """A convolution, max pooling, batch normalization and ReLU, in that order."""

    input_channels: int
    output_channels: int
    kernel_size: int  # with a padding of 1
    stride: int
    position_count: int  # of the convolution's output
    pool_size: int  # 1 for no pooling

    @property
    def weight_count(self) -> int:
        return self.input_channels * self.output_channels * self.kernel_size**2


@dataclass(frozen=True)
class Architecture:
    """The blocks, then average pooling, then a linear layer on all remaining positions."""

    blocks: list[Block]
    head_pool_size: tuple[int, int]
    head_input_count: int

    @classmethod
    def build(cls, spec: CnnSpec, image_shape: ImageShape | None) -> Self:
        height, width, input_channels = complete_image_shape(spec.check_image_shape(image_shape))
        stride = spec.stride or max(round(min(height, width) / FIRST_STAGE_SIDE), 1)
        blocks = []
        for stage_index, channels in enumerate(spec.channels):
            for block_index in range(spec.depth):
                height, width = height // stride, width // stride
                starts_later_stage = stage_index > 0 and block_index == 0
                pool_size = 2 if starts_later_stage and min(height, width) >= MIN_POOLED_SIDE else 1
                blocks.append(
                    Block(input_channels, channels, stride + 2, stride, height * width, pool_size)
                )
                height, width = height // pool_size, width // pool_size
                input_channels, stride = channels, 1
        pool_height, pool_width = _choose_head_pool_size(height), _choose_head_pool_size(width)
        position_count = (height // pool_height) * (width // pool_width)
        return cls(blocks, (pool_height, pool_width), position_count * input_channels)

    def count_multiplications(self) -> int:
        """Count those of the convolutions, in one image's forward pass."""
        return sum(block.weight_count * block.position_count for block in self.blocks)

    def count_activations(self) -> int:
        return sum(block.output_channels * block.position_count for block in self.blocks)

    def count_parameters(self, class_count: int) -> int:
        """Count the trained parameters, which exclude the normalization statistics."""
        block_count = sum(block.weight_count + 2 * block.output_channels for block in self.blocks)
        return block_count + (self.head_input_count + 1) * (class_count or 1)


def complete_image_shape(image_shape: ImageShape) -> tuple[int, int, int]:
    """Return (height, width, channels). A grayscale shape has no channel axis."""
    height, width, channel_count, *_ = *image_shape, 1
    return height, width, channel_count


def _choose_head_pool_size(side: int) -> int:
    return max(side // MAX_HEAD_SIDE, 1)
