"""The hyperparameters of a convolutional network."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.models.base import ImageShape
from heldout_core.models.networks.spec import NetworkSpec

AUGMENTATION_FIELDS = "flip", "shift", "rotation", "color_jitter"


class CnnSpec(NetworkSpec):
    """A convolutional network for small images, trained on cross-entropy or squared error."""

    family: Literal["cnn"] = "cnn"
    channels: list[Annotated[int, Field(ge=1, le=1024)]] = Field(
        default=[32, 64, 128], min_length=1, max_length=8
    )
    """The width of each stage. Each stage after the first halves the resolution."""
    depth: int = Field(default=2, ge=1, le=8)
    """The number of convolutions in each stage."""
    stride: int | None = Field(default=None, ge=1, le=16)
    """The first convolution's stride. The default leaves about 16 pixels on the shorter side."""
    flip: bool = False
    """Mirror half of the training images, and average each prediction over both orientations."""
    shift: int = Field(default=0, ge=0, le=64)
    """Move each training image by up to this many pixels along each axis."""
    rotation: float = Field(default=0.0, ge=0, le=180)
    """Rotate each training image by up to this many degrees in either direction."""
    color_jitter: float = Field(default=0.0, ge=0, lt=1)
    """Change each training image's brightness and contrast by up to this fraction."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """`muon` orthogonalizes the updates of all convolutions but the first. The rest use AdamW."""
    learning_rate: float = Field(default=0.005, gt=0, le=1e12)
    """The step size; under a schedule, its peak."""
    schedule: Literal["constant", "cosine", "one_cycle"] = "one_cycle"
    """How the step size changes over the budget, update by update."""
    batch_size: int = Field(default=128, ge=2, le=65_536)
    """Images in each update."""
    epochs: int = Field(default=10, ge=1, le=limits.EPOCHS)
    """The maximum number of passes over the training images."""
    updates: int | None = Field(default=None, ge=1, le=limits.UPDATES)
    """A budget in optimizer steps, which replaces `epochs`."""
    patience: int | None = Field(default=None, ge=1, le=10_000)
    """Stop after this many epochs without improvement, at the best weights; null keeps the last."""
    stop_epoch: int | None = Field(default=None, ge=1, le=limits.EPOCHS)
    """Stop after this epoch, with the schedule still laid out over the whole budget."""
    min_delta: float = Field(default=1e-4, ge=0)
    """The least loss decrease that is an improvement; in a regression, over the target variance."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of each label that is spread over all classes."""
    weight_decay: float = Field(default=0.1, ge=0, le=1e12)
    """Decoupled decay: each update first multiplies the weights by 1 - step size · weight_decay."""
    checkpoints: bool = False
    """Keep the weights of each epoch, so that the test evaluation can draw the test curve."""

    requires_pixels: ClassVar[bool] = True

    def resolve_defaults(self, is_image_data: bool) -> Self:
        return self.model_copy(update={"scaling": self.scaling or "none"})

    def check_image_shape(self, image_shape: ImageShape | None) -> ImageShape:
        """Return `image_shape`, or raise InvalidInput if this model cannot take it."""
        if image_shape is None:
            raise InvalidInput(
                "family='cnn' requires an image as the only feature, but dataset has feature "
                "columns that are not images. Use family='mlp' or 'boosted_trees'.",
                "model.family",
            )
        min_side = min(image_shape[:2])
        for name, value in ("stride", self.stride or 1), ("shift", self.shift):
            if value > min_side:
                raise InvalidInput(
                    f"{name}={value} exceeds the images' shorter side of {min_side} pixels. "
                    f"Lower {name}.",
                    f"model.{name}",
                )
        return image_shape

    def get_label(self) -> str:
        return f"CNN {'-'.join(map(str, self.channels))}{self.label_suffix}"

    def get_batch_size(self, row_count: int) -> int:
        """Batch normalization requires two images, so a single one is repeated."""
        return super().get_batch_size(max(row_count, 2))
