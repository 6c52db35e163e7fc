"""A stack's loss over one epoch: its gradient in the outputs at each step, and its running scores.

`labels` and `row_weights` are (steps, S, 1, batch). Padding has weight 0. `compute_gradient` takes
one step's slice of `targets`, `normalized_weights` and `outputs`, and fills the last.
"""

import torch
from torch import Tensor


class CrossEntropy:
    def __init__(
        self, labels: Tensor, row_weights: Tensor, class_count: int, smoothing: Tensor
    ) -> None:
        self._labels, self._row_weights = labels, row_weights
        self.normalized_weights = row_weights / row_weights.sum(3, keepdim=True)
        # The gradient in the logits is normalized weight · (softmax - target).
        self.targets = (self.normalized_weights * smoothing / class_count).repeat(
            1, 1, class_count, 1
        )
        self.targets.scatter_add_(2, labels, self.normalized_weights * (1 - smoothing)).neg_()
        self.outputs = torch.empty_like(self.targets)  # log probabilities

    @staticmethod
    def compute_gradient(
        logits: Tensor, targets: Tensor, weights: Tensor, output: Tensor
    ) -> Tensor:
        # Computed explicitly, since torch's softmax is several times slower along a middle axis.
        exponentials = logits.sub_(logits.amax(1, keepdim=True)).exp()
        total = exponentials.sum(1, keepdim=True)
        gradient = targets.addcmul_(exponentials, weights / total)
        torch.sub(logits, total.log_(), out=output)
        return gradient

    def compute_running_scores(self) -> dict[str, Tensor]:
        return _compute_class_scores(self.outputs, self._labels, self._row_weights)

    @staticmethod
    def compute_scores(logits: Tensor, labels: Tensor, row_weights: Tensor) -> dict[str, Tensor]:
        return _compute_class_scores(torch.log_softmax(logits, 2), labels, row_weights)


class SquaredError:
    """The gradient is that of half the squared error. The scores report the squared error."""

    def __init__(
        self, labels: Tensor, row_weights: Tensor, class_count: int, smoothing: Tensor
    ) -> None:
        self.targets, self._row_weights = labels, row_weights
        self.normalized_weights = row_weights / row_weights.sum(3, keepdim=True)
        self.outputs = torch.empty_like(row_weights)  # errors

    @staticmethod
    def compute_gradient(
        values: Tensor, targets: Tensor, weights: Tensor, output: Tensor
    ) -> Tensor:
        return torch.sub(values, targets, out=output) * weights

    def compute_running_scores(self) -> dict[str, Tensor]:
        return {"loss": _compute_weighted_mean(self.outputs.square(), self._row_weights)}

    @staticmethod
    def compute_scores(values: Tensor, labels: Tensor, row_weights: Tensor) -> dict[str, Tensor]:
        return {"loss": _compute_weighted_mean((values - labels).square(), row_weights)}


def _compute_class_scores(
    log_probabilities: Tensor, labels: Tensor, row_weights: Tensor
) -> dict[str, Tensor]:
    true_log_probabilities = log_probabilities.gather(2, labels)
    # argmax is several times slower. A row with equal outputs for all classes counts as incorrect.
    highest = log_probabilities.amax(2, keepdim=True)
    lowest = log_probabilities.amin(2, keepdim=True)
    is_correct = (true_log_probabilities == highest) & (true_log_probabilities > lowest)
    return {
        "loss": -_compute_weighted_mean(true_log_probabilities, row_weights),
        "accuracy": _compute_weighted_mean(is_correct, row_weights),
    }


def _compute_weighted_mean(values: Tensor, row_weights: Tensor) -> Tensor:
    """Return the weighted mean for each member, (S,)."""
    total = (values * row_weights).sum((0, 2, 3), dtype=torch.float64)
    return total / row_weights.sum((0, 2, 3), dtype=torch.float64)
