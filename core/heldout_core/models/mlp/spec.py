"""The hyperparameters of a multilayer perceptron."""

from typing import Annotated, Literal

from pydantic import Field

from heldout_core import limits
from heldout_core.models.networks.spec import NetworkSpec
from heldout_core.models.preprocessing import PreprocessingConfig


class MlpSpec(NetworkSpec):
    """A multilayer perceptron, trained on cross-entropy or squared error."""

    family: Literal["mlp"] = "mlp"
    hidden: list[Annotated[int, Field(ge=1, le=16384)]] = Field(default=[128, 128], max_length=32)
    """The width of each hidden layer."""
    activation: Literal["relu", "sigmoid", "tanh", "silu"] = "relu"
    """The hidden layers' nonlinearity."""
    input_clip: float | None = Field(default=None, ge=0.01, le=1e6)
    """Clip each scaled feature z smoothly to this magnitude c, as z / √(1 + (z / c)²)."""
    periodic_features: int = Field(default=0, ge=0, le=64)
    """Add this many inputs sin(frequency · z + phase), both learned, for each number z."""
    frequency_std: float | None = Field(default=None, gt=0, le=1000)
    """The standard deviation of the initial frequencies of `periodic_features`; by default 1."""
    input_scale_rate: float = Field(default=0.0, ge=0, le=1000)
    """Learn a factor for each input, at this multiple of `learning_rate`. 0 learns none."""
    input_scale_l1: float | None = Field(default=None, ge=0, le=1e12)
    """Adds this multiple of the sum of those factors' magnitudes to the loss, to select inputs."""
    init_std: float | None = Field(default=None, gt=0, le=100)
    """Draw weights from a normal with this std, with zero biases. Else as `torch.nn.Linear`."""
    init_gain: float = Field(default=1.0, gt=0, le=100)
    """Multiplies the initial weights. Without `init_std`, √6 gives He's initialization."""
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    """`weight_decay` is decoupled under all three, so `adam` and `adamw` take the same steps."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1e12)
    """The step size; under a schedule, its peak."""
    momentum: float | None = Field(default=None, ge=0, lt=1)
    """For `sgd`."""
    beta2: float = Field(default=0.999, ge=0, lt=1)
    """The decay rate of Adam's mean squared gradient."""
    schedule: Literal["constant", "cosine", "one_cycle"] = "constant"
    """How the step size changes over the budget, update by update."""
    batch_size: int = Field(default=128, ge=1, le=10_000_000)
    """Rows in each update."""
    epochs: int = Field(default=50, ge=1, le=limits.EPOCHS)
    """The maximum number of passes over the training rows."""
    updates: int | None = Field(default=None, ge=1, le=limits.UPDATES)
    """A budget in optimizer steps, which replaces `epochs`."""
    updates_per_epoch: int | None = Field(default=None, ge=1, le=limits.UPDATES)
    """Make each epoch this many full batches, whatever the row count, instead of one pass."""
    patience: int | None = Field(default=10, ge=1, le=10_000)
    """Stop after this many epochs without improvement, at the best weights; null keeps the last."""
    stop_epoch: int | None = Field(default=None, ge=1, le=limits.EPOCHS)
    """Stop after this epoch, with the schedule still laid out over the whole budget."""
    min_delta: float = Field(default=1e-4, ge=0)
    """The least loss decrease that is an improvement; in a regression, over the target variance."""
    dropout: float = Field(default=0.0, ge=0, le=0.99)
    """The fraction of hidden units dropped in each update."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of each label that is spread over all classes."""
    l1: float = Field(default=0.0, ge=0, le=1e12)
    """Adds l1 · ‖w‖₁ to the loss."""
    l2: float = Field(default=0.0, ge=0, le=1e12)
    """Adds (l2 / 2) · ‖w‖² to the loss."""
    weight_decay: float = Field(default=0.0, ge=0, le=1e12)
    """Decoupled decay: each update first multiplies the weights by 1 - step size · weight_decay."""
    max_norm: float | None = Field(default=None, gt=0, le=1e12)
    """After each update, scale the network's weights back to ‖w‖ ≤ max_norm."""
    decay_biases: bool = False
    """Whether `l1`, `l2`, `weight_decay` and `max_norm` apply to the biases too."""
    checkpoints: bool = False
    """Keep the weights of each epoch, so that the test evaluation can draw the test curve."""

    @property
    def preprocessing_config(self) -> PreprocessingConfig:
        return PreprocessingConfig(scaling=self.scaling or "standard", compact=True)

    def find_unused_fields(self) -> dict[str, str]:
        unused_fields = {}
        if self.momentum is not None and self.optimizer != "sgd":
            unused_fields["momentum"] = "Set optimizer to 'sgd'"
        if self.frequency_std is not None and not self.periodic_features:
            unused_fields["frequency_std"] = "Set periodic_features"
        if self.input_scale_l1 is not None and not self.input_scale_rate:
            unused_fields["input_scale_l1"] = "Set input_scale_rate"
        return unused_fields

    def get_label(self) -> str:
        layer_label = "-".join(map(str, self.hidden)) or "without hidden layers"
        return f"MLP {layer_label}{self.label_suffix}"

    def get_layer_widths(self, input_count: int, class_count: int) -> list[int]:
        return [input_count, *self.hidden, class_count or 1]

    def get_batch_size(self, row_count: int) -> int:
        return self.batch_size if self.updates_per_epoch else super().get_batch_size(row_count)

    def count_batches(self, row_count: int) -> int:
        return self.updates_per_epoch or super().count_batches(row_count)
