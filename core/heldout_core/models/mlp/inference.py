"""A trained network's forward pass in NumPy, so that prediction does not require torch."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from heldout_core.arrays import Arrays, Floats
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.preprocessing import to_float32

INPUT_PREFIX = "network_input."
FREQUENCY, PHASE = f"{INPUT_PREFIX}frequency", f"{INPUT_PREFIX}phase"  # (numbers, K)
NUMBER_COLUMNS = f"{INPUT_PREFIX}number_columns"
# Beyond this multiple of `input_clip`, the clipped value is constant, and its square can overflow.
MAX_CLIP_RATIO = 1e8


def clip_smoothly(features: Floats, limit: float) -> Floats:
    """Return z / √(1 + (z / limit)²) for each z in `features`."""
    clipped = features.clip(-MAX_CLIP_RATIO * limit, MAX_CLIP_RATIO * limit)
    divisors = np.square(clipped)
    divisors *= limit**-2
    divisors += 1
    clipped /= np.sqrt(divisors, out=divisors)
    return clipped


def compute_outputs(model: MlpSpec, arrays: Arrays, features: Floats) -> Floats:
    """Return the last layer's outputs (outputs, rows) for `features` (rows, columns)."""
    outputs = to_float32(features).T
    if model.input_clip is not None:
        outputs = clip_smoothly(outputs, model.input_clip)
    if FREQUENCY in arrays:
        angles = arrays[FREQUENCY][:, :, None] * outputs[arrays[NUMBER_COLUMNS], None]
        angles += arrays[PHASE][:, :, None]
        outputs = np.concatenate([outputs, *np.sin(angles, out=angles)])
    activate = _ACTIVATIONS[model.activation]
    for layer in range(len(model.hidden) + 1):
        outputs = arrays[f"{2 * layer}.weight"] @ (activate(outputs) if layer else outputs)
        outputs += arrays[f"{2 * layer}.bias"][:, None]
    return outputs


def _apply_relu(preactivations: Floats) -> Floats:
    return np.maximum(preactivations, 0, out=preactivations)


def _apply_silu(preactivations: Floats) -> Floats:
    """x · sigmoid(x) = h + h · tanh(h) for h = x / 2. tanh is vectorized, and `expit` is not."""
    preactivations *= 0.5
    outputs = np.tanh(preactivations)
    outputs += 1
    outputs *= preactivations
    return outputs


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "relu": _apply_relu,
    "sigmoid": expit,
    "tanh": np.tanh,
    "silu": _apply_silu,
}
