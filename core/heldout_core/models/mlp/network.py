"""The forward and backward pass of a stack of S same-shaped networks.

Activations are (S, width, rows), so each layer is one batched product for the whole stack. The
backward pass is explicit, since autograd's overhead exceeds a small network's arithmetic.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heldout_core.models.mlp.inference import FREQUENCY, PHASE
from heldout_core.models.mlp.parameters import SCALE, ParameterLayout
from heldout_core.models.mlp.products import multiply_batched
from heldout_core.models.mlp.spec import MlpSpec

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "silu": torch.ops.aten.silu.default,
}
# Each takes the gradient and the activation's argument. All activations but SiLU overwrite that
# argument with their output, from which autograd's own formulas compute the derivative.
_ACTIVATION_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda delta, output: torch.ops.aten.threshold_backward.default(delta, output, 0),
    "sigmoid": torch.ops.aten.sigmoid_backward.default,
    "tanh": torch.ops.aten.tanh_backward.default,
    "silu": torch.ops.aten.silu_backward.default,
}


class PeriodicFeatures:
    """sin(frequency · z + phase), K times for each of the N number columns z."""

    def __init__(
        self, layout: ParameterLayout, blocks: dict[str, Tensor], gradients: dict[str, Tensor]
    ) -> None:
        self._frequency, self._phase = blocks[FREQUENCY][..., None], blocks[PHASE][..., None]
        self._frequency_gradient, self._phase_gradient = gradients[FREQUENCY], gradients[PHASE]
        self._columns = torch.tensor(layout.columns.numbers, device=self._phase.device)

    def forward(self, features: Tensor) -> Tensor:
        """Append (S, N · K, rows) to `features` (S, columns, rows)."""
        features = features.contiguous()
        self._numbers = features.index_select(1, self._columns)[:, :, None]
        self._angles = (self._frequency * self._numbers).add_(self._phase)
        return torch.cat([features, self._angles.sin().flatten(1, 2)], 1)

    def backward(self, delta: Tensor) -> None:
        """`delta` is the gradient in the appended features."""
        delta = self._angles.cos_().mul_(delta.view_as(self._angles))
        torch.sum(delta, 3, out=self._phase_gradient)
        torch.sum(delta.mul_(self._numbers), 3, out=self._frequency_gradient)


class NetworkStack:
    def __init__(self, layout: ParameterLayout, model: MlpSpec, parameters: Tensor) -> None:
        self.layout, self.parameters = layout, parameters
        self.gradient = torch.zeros_like(parameters)
        blocks, gradients = layout.split_blocks(parameters), layout.split_blocks(self.gradient)
        layer_names = range(0, 2 * len(model.hidden) + 1, 2)
        self._weights = [blocks[f"{name}.weight"] for name in layer_names]
        self._biases = [blocks[f"{name}.bias"][..., None] for name in layer_names]
        self._weight_gradients = [gradients[f"{name}.weight"] for name in layer_names]
        self._bias_gradients = [gradients[f"{name}.bias"] for name in layer_names]
        self._scale = None
        if SCALE in blocks:
            # Scaling the first layer's weights is equivalent to scaling its inputs, and the scale's
            # gradient then needs no matrix product.
            self._scale, self._scale_gradient = blocks[SCALE][:, None], gradients[SCALE]
            self._unscaled_weight = self._weights[0]
            self._weights[0] = torch.empty_like(self._unscaled_weight)
        self._periodic_features = None
        if FREQUENCY in blocks:
            self._periodic_features = PeriodicFeatures(layout, blocks, gradients)
        self._transposed_weights = [weight.mT for weight in self._weights]
        self._activate = _ACTIVATIONS[model.activation]
        self._differentiate = _ACTIVATION_GRADIENTS[model.activation]
        self._inputs: list[Tensor] = []
        self._activation_arguments: list[Tensor] = []
        self._masks: Sequence[Tensor] = ()

    def forward(self, activations: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        """Return each member's logits for a batch. `masks` are the dropout factors by layer."""
        self._inputs, self._activation_arguments, self._masks = [], [], masks
        if self._periodic_features is not None:
            activations = self._periodic_features.forward(activations)
        if self._scale is not None:
            torch.mul(self._unscaled_weight, self._scale, out=self._weights[0])
        for layer, (weight, bias) in enumerate(zip(self._weights, self._biases, strict=True)):
            if layer:
                self._activation_arguments.append(activations)
                activations = self._activate(activations)
                activations = activations * masks[layer - 1] if masks else activations
            self._inputs.append(activations)
            activations = multiply_batched(weight, activations).add_(bias)
        return activations

    def backward(self, delta: Tensor) -> None:
        """Fill `gradient`, from the loss's gradient in the last forward pass's logits."""
        for layer in reversed(range(len(self._weights))):
            multiply_batched(delta, self._inputs[layer].mT, out=self._weight_gradients[layer])
            torch.sum(delta, 2, out=self._bias_gradients[layer])
            if layer:
                delta = multiply_batched(self._transposed_weights[layer], delta)
                if self._masks:
                    delta *= self._masks[layer - 1]
                delta = self._differentiate(delta, self._activation_arguments[layer - 1])
        if self._periodic_features is not None:
            weight = self._weights[0][:, :, self.layout.columns.count :].contiguous()
            self._periodic_features.backward(multiply_batched(weight.mT, delta))
        if self._scale is not None:
            weight_gradient = self._weight_gradients[0]
            torch.sum(weight_gradient * self._unscaled_weight, 1, out=self._scale_gradient)
            weight_gradient *= self._scale
