"""A trained network's forward pass in NumPy, so that prediction does not require torch."""

from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from heldout_core.arrays import Arrays, Floats, strip_prefix
from heldout_core.models.cnn.architecture import BATCH_NORM_EPSILON, Architecture, Block


class NumpyNetwork:
    """`parameters` are the `state_dict` of a `ConvolutionalNetwork`."""

    def __init__(self, architecture: Architecture, parameters: Arrays) -> None:
        self._architecture, self._parameters = architecture, parameters
        self._block_parameters = [
            _prepare_block(strip_prefix(f"blocks.{index}", parameters))
            for index in range(len(architecture.blocks))
        ]

    def compute_outputs(self, images: Floats) -> Floats:
        """Map pixels from 0 to 255 (rows, height, width, channels) to outputs (rows, outputs)."""
        parameters = self._parameters
        activations = (images - parameters["pixel_means"]) * parameters["pixel_factors"]
        for block, (weights, scales, offsets) in zip(
            self._architecture.blocks, self._block_parameters, strict=True
        ):
            activations = _convolve(activations, weights, block)
            activations = _pool(np.maximum, activations, block.pool_size, block.pool_size)
            activations *= scales
            activations += offsets
            np.maximum(activations, 0, out=activations)
        pool_height, pool_width = self._architecture.head_pool_size
        means = _pool(np.add, activations, pool_height, pool_width) / (pool_height * pool_width)
        products = means.reshape(len(means), -1) @ parameters["head.weight"].T
        return np.asarray(products + parameters["head.bias"])


def _prepare_block(parameters: Arrays) -> tuple[Floats, Floats, Floats]:
    """Return the weights (patch values, channels), and the normalization as scales and offsets."""
    weights = parameters["convolution.weight"]
    deviations = np.sqrt(parameters["normalization.running_var"] + BATCH_NORM_EPSILON)
    scales = parameters["normalization.weight"] / deviations
    offsets = parameters["normalization.bias"] - parameters["normalization.running_mean"] * scales
    return weights.transpose(2, 3, 1, 0).reshape(-1, len(weights)), scales, offsets


def _convolve(inputs: Floats, weights: Floats, block: Block) -> Floats:
    """Multiply a matrix of all patches by `weights` (im2col). Channels are the last axis."""
    padded = np.pad(inputs, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = sliding_window_view(padded, (block.kernel_size, block.kernel_size), axis=(1, 2))
    patches = windows[:, :: block.stride, :: block.stride].transpose(0, 1, 2, 4, 5, 3)
    return (patches.reshape(-1, len(weights)) @ weights).reshape(*patches.shape[:3], -1)


def _pool(operation: np.ufunc, inputs: Floats, pool_height: int, pool_width: int) -> Floats:
    """Reduce each whole window with `operation`. As in torch, a remainder is dropped."""
    height = inputs.shape[1] // pool_height * pool_height
    width = inputs.shape[2] // pool_width * pool_width
    window_cells = (
        inputs[:, row:height:pool_height, column:width:pool_width]
        for row, column in np.ndindex(pool_height, pool_width)
    )
    return reduce(operation, window_cells)
