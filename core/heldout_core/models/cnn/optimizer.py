"""AdamW, and Muon (Jordan et al. 2024), which orthogonalizes each weight matrix's momentum.

`torch.optim.Muon` takes no convolution weights, and it always computes in bfloat16, which is slow
on processors without those instructions.
"""

import math

import torch
from torch import Tensor

from heldout_core.models.cnn.network import ConvolutionalNetwork
from heldout_core.models.cnn.spec import CnnSpec

ADAM_BETAS, MUON_MOMENTUM = (0.9, 0.99), 0.9
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
MIN_NORM = 1e-7
# The root mean square of an AdamW update, to which Muon's is scaled so that both take one rate.
UPDATE_RMS = 0.2


class Optimizer:
    def __init__(self, network: ConvolutionalNetwork, spec: CnnSpec, dtype: torch.dtype) -> None:
        self._spec, self._dtype, self._weights = spec, dtype, network.list_weights()
        self._muon_weights = self._weights[1:-1] if spec.optimizer == "muon" else []
        self._momenta = [torch.zeros_like(weight) for weight in self._muon_weights]
        muon_weights = set(self._muon_weights)
        parameters = [tensor for tensor in network.parameters() if tensor not in muon_weights]
        self._rate = parameters[0].new_zeros(())
        self._adam = torch.optim.Adam(parameters, self._rate, ADAM_BETAS, fused=True)
        # Adam would create its state in the first step, which is too late to restore a checkpoint.
        for parameter in parameters:
            self._adam.state[parameter] = {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def list_state_tensors(self) -> list[Tensor]:
        adam_tensors = [tensor for state in self._adam.state.values() for tensor in state.values()]
        return self._momenta + adam_tensors

    @torch.no_grad()
    def step(self, rate_factor: Tensor) -> None:
        """Update the parameters from their gradients, and delete those."""
        self._rate.copy_(self._spec.learning_rate * rate_factor)
        decay_factor = 1 - self._rate * self._spec.weight_decay
        for weight in self._weights:
            weight.mul_(decay_factor)
        self._adam.step()
        self._adam.zero_grad()
        for weight, momentum in zip(self._muon_weights, self._momenta, strict=True):
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
            nesterov_momentum = gradient.lerp_(momentum, MUON_MOMENTUM)
            # In channels-last memory, this order of axes is contiguous.
            matrix = nesterov_momentum.permute(0, 2, 3, 1).flatten(1)
            update = orthogonalize_matrix(matrix.to(self._dtype))
            target = weight.permute(0, 2, 3, 1)
            scale = UPDATE_RMS * math.sqrt(max(matrix.shape))
            target.addcmul_(update.reshape(target.shape).float(), self._rate, value=-scale)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximate U Vᵀ for `matrix` = U S Vᵀ, by a quintic Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / torch.linalg.vector_norm(matrix).clamp(min=MIN_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
