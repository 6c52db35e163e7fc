"""One optimizer step for a whole stack, with a learning rate and penalties per member."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heldout_core.models.mlp.network import NetworkStack
from heldout_core.models.mlp.parameters import SCALE
from heldout_core.models.mlp.spec import MlpSpec

BETA_1, EPSILON = 0.9, 1e-8


def compute_rate_factor(schedule: str, update_index: int, update_budget: int) -> float:
    """Return the fraction of the peak learning rate at `update_index`, as in torch's schedulers."""

    def interpolate_cosine(start: float, end: float, progress: float) -> float:
        return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2

    if schedule == "cosine":
        return interpolate_cosine(1, 0, update_index / update_budget)
    if schedule == "one_cycle":
        peak_index = 0.3 * update_budget - 1
        if update_index < peak_index:
            return interpolate_cosine(1 / 25, 1, update_index / peak_index)
        return interpolate_cosine(
            1, 1 / 25 / 1e4, (update_index - peak_index) / (update_budget - 1 - peak_index)
        )
    return 1.0


def _get_learning_rate(model: MlpSpec, parameter_name: str) -> float:
    if parameter_name == SCALE:
        return model.learning_rate * model.input_scale_rate
    return model.learning_rate


def _get_l1(model: MlpSpec, parameter_name: str) -> float:
    if parameter_name == SCALE:
        return model.input_scale_l1 or 0.0
    return model.l1 * _is_penalized(model, parameter_name)


def _is_penalized(model: MlpSpec, parameter_name: str) -> bool:
    if parameter_name.endswith(".bias"):
        return model.decay_biases
    return parameter_name.endswith(".weight")


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: float | Tensor) -> None:
    if isinstance(factor, Tensor):
        total.addcmul_(left, right * factor)
    else:
        total.addcmul_(left, right, value=factor)


class Optimizer:
    """Adam or SGD. `moments` restores the state after members are removed from a stack."""

    def __init__(
        self,
        stack: NetworkStack,
        models: Sequence[MlpSpec],
        moments: list[Tensor] | None = None,
    ) -> None:
        self._stack, self._is_adam = stack, models[0].optimizer != "sgd"
        parameters, self._beta2 = stack.parameters, models[0].beta2

        def broadcast_setting(get_value: Callable[[MlpSpec, str], float]) -> Tensor:
            values = {
                name: [get_value(model, name) for model in models] for name in stack.layout.shapes
            }
            distinct_values = set().union(*values.values())
            if len(distinct_values) == 1:
                return parameters.new_tensor(distinct_values.pop())
            return stack.layout.broadcast_values(values).to(parameters)

        def broadcast_nonzero_setting(get_value: Callable[[MlpSpec, str], float]) -> Tensor | None:
            setting = broadcast_setting(get_value)
            return setting if setting.any() else None

        self._learning_rate = broadcast_setting(_get_learning_rate)
        self._momentum = broadcast_nonzero_setting(lambda model, _: model.momentum or 0.0)
        self._l1 = broadcast_nonzero_setting(_get_l1)
        self._l2 = broadcast_nonzero_setting(
            lambda model, name: model.l2 * _is_penalized(model, name)
        )
        self._weight_decay = broadcast_nonzero_setting(
            lambda model, name: (
                model.learning_rate * model.weight_decay * _is_penalized(model, name)
            )
        )
        self._max_norms = None
        if any(model.max_norm for model in models):
            self._max_norms = parameters.new_tensor(
                [model.max_norm or math.inf for model in models]
            )
            self._norm_includes_biases = parameters.new_tensor(
                [model.decay_biases for model in models]
            )
        self.moments = moments or [torch.zeros_like(parameters) for _ in range(1 + self._is_adam)]

    def compute_step_factors(self, update_index: int, rate_factor: float) -> list[float]:
        """Return the scalars of `step`. `rate_factor` scales all learning rates."""
        if not self._is_adam:
            return [-rate_factor, -rate_factor, 0.0]
        bias_correction = math.sqrt(1 - self._beta2 ** (update_index + 1))
        step_factor = rate_factor * (bias_correction / (1 - BETA_1 ** (update_index + 1)))
        return [-rate_factor, -step_factor, EPSILON * bias_correction]

    def step(self, step_factors: list[float] | Tensor) -> None:
        """Apply and overwrite the stack's gradient. A CUDA graph needs the factors as a tensor."""
        decay_factor, step_factor, epsilon = step_factors
        parameters, gradient = self._stack.parameters, self._stack.gradient
        if self._l2 is not None:
            gradient.addcmul_(parameters, self._l2)
        if self._l1 is not None:
            gradient.addcmul_(parameters.sign(), self._l1)
        if self._weight_decay is not None:
            _add_product(parameters, parameters, self._weight_decay, decay_factor)
        if self._is_adam:
            first_moment, second_moment = self.moments
            first_moment.lerp_(gradient, 1 - BETA_1)
            second_moment.lerp_(gradient.square_(), 1 - self._beta2)
            torch.sqrt(second_moment, out=gradient).add_(epsilon)
            torch.div(first_moment, gradient, out=gradient)
        elif self._momentum is not None:
            gradient = torch.addcmul(gradient, self.moments[0], self._momentum, out=self.moments[0])
        _add_product(parameters, gradient, self._learning_rate, step_factor)
        if self._max_norms is not None:
            self._apply_max_norm(self._max_norms)

    def _apply_max_norm(self, max_norms: Tensor) -> None:
        blocks = [
            block.flatten(1)
            for name, block in self._stack.layout.split_blocks(self._stack.parameters).items()
            if name.endswith((".weight", ".bias"))
        ]
        squared_norms = torch.stack([block.square().sum(1) for block in blocks])
        norms = (
            squared_norms[::2].sum(0) + self._norm_includes_biases * squared_norms[1::2].sum(0)
        ).sqrt()
        weight_scales = (max_norms / norms).clamp_(max=1)
        bias_scales = torch.where(self._norm_includes_biases > 0, weight_scales, 1)
        for block_index, block in enumerate(blocks):
            block *= (bias_scales if block_index % 2 else weight_scales)[:, None]
