"""The base classes of a family's settings and fitted model, and the arguments of a fit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from heldout_core.arrays import Arrays, Floats, Labels
from heldout_core.data.image_encoding import PIXELS
from heldout_core.data.target import find_class
from heldout_core.errors import InvalidInput
from heldout_core.formatting import flatten_value
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.preprocessing import Encoder, PreprocessingConfig, Scaling
from heldout_core.schema import Row, Spec

# Arrays of earlier epochs are stored under this prefix. Exports omit them.
EPOCH_PREFIX = "epoch"
# Omitted when unset, so that the settings and the keys of fits on tables do not have it.
ImageEncoderName = Annotated[
    str | None, Field(min_length=1, max_length=200, exclude_if=lambda name: name is None)
]

# (height, width), or with a last axis of channels.
type ImageShape = tuple[int, ...]


@dataclass(frozen=True)
class ProblemSize:
    row_count: int
    column_count: int
    class_count: int  # 0 in a regression
    feature_count: int | None = None  # `column_count` if each categorical column counts once
    number_count: int | None = None  # the columns that are numbers
    image_shape: ImageShape | None = None  # if the only feature is an image


@dataclass(frozen=True, eq=False)
class Examples:
    features: Floats  # (rows, terms), or (rows, height, width, channels)
    labels: Labels  # standardized in a regression
    categorical_columns: tuple[int, ...] = ()  # the features that hold category codes
    weights: Floats | None = None  # (rows,): positive with a mean of 1, or None if all are equal


@dataclass(frozen=True)
class TrainingJob[SpecT: "ModelSpec"]:
    model: SpecT
    seed: int
    train: Examples
    eval_set: Examples | None  # scored after each epoch, and monitored by early stopping
    class_weights: Floats | None = None

    def compute_row_weights(self, examples: Examples) -> Floats | None:
        """Return each row's weight in the loss: its own weight times that of its class."""
        if self.class_weights is None:
            return examples.weights
        row_weights = self.class_weights[examples.labels]
        return row_weights if examples.weights is None else row_weights * examples.weights


class CheckpointStore:
    """Stores training state for resuming after a crash. This base class stores nothing."""

    def load(self, name: str) -> Arrays | None:
        return None

    def save(self, name: str, arrays: Arrays) -> None:
        return None


@dataclass(frozen=True)
class TrainingContext:
    """The device, callbacks and checkpoint store that all jobs of a `Model.fit` call use."""

    class_count: int  # 0 in a regression
    device: str = "cpu"
    raise_if_cancelled: Callable[[], None] = lambda: None
    on_epoch: Callable[[TrainingJob["ModelSpec"], Row], None] = lambda job, scores: None
    checkpoint_store: CheckpointStore = field(default_factory=CheckpointStore)


@dataclass
class TrainingResult:
    model: "Model[Any]"
    statistics: Row
    history: list[Row] = field(default_factory=list)
    diverged: bool = False
    train_outputs: Floats | None = None  # `predict` on the training rows, if training computed it


class ModelSpec(Spec):
    family: str
    scaling: Scaling | None = None
    """Fitted on the fit's training rows. The default is `standard`, or `none` for images."""
    class_weight: (
        Literal["balanced"] | dict[str, Annotated[float, Field(ge=1e-6, le=1e6)]] | None
    ) = None
    """Loss weights by class label (1 if omitted), or `balanced` for inverse class frequency."""
    log_target: bool = False
    """Fit the logarithm of a positive target. Predictions and scores keep the target's units."""
    image_encoder: ImageEncoderName = None
    """`pixels` or a backbone's name. By default a backbone on photographs, else `pixels`."""

    requires_pixels: ClassVar[bool] = False
    """Whether the only image encoder that the family takes is `pixels`."""
    trivial: ClassVar[bool] = False
    """Trivial models are baselines, and never finalists."""
    demonstrates: ClassVar[str | None] = None
    """The phenomenon that a demonstration-only model shows. None for other models."""
    is_external: ClassVar[bool] = False
    """Whether it is fitted outside the service, which stores its predictions and no model."""

    @property
    def is_seeded(self) -> bool:
        """Whether the seed changes the result."""
        return False

    @property
    def preprocessing_config(self) -> PreprocessingConfig:
        return PreprocessingConfig(scaling=self.scaling or "standard")

    @property
    def label_suffix(self) -> str:
        """The part of `get_label` that is common to all families."""
        return ", log target" if self.log_target else ""

    def resolve_defaults(self, is_image_data: bool) -> Self:
        """Return a copy with the data-dependent defaults filled in."""
        return self.model_copy(
            update={"scaling": self.scaling or ("none" if is_image_data else "standard")}
        )

    @property
    def stops_early(self) -> bool:
        return False

    def check_task(self, classes: list[str]) -> None:
        """Raise InvalidInput if a field does not suit `classes`, which is empty in a regression."""
        if self.class_weight is not None and not classes:
            raise InvalidInput(
                f"class_weight={self.class_weight!r} requires task='classification', but "
                "task='regression' has no classes. Remove class_weight.",
                "model.class_weight",
            )
        if self.log_target and classes:
            raise InvalidInput(
                "log_target=true requires task='regression', but task='classification'. "
                "Remove log_target.",
                "model.log_target",
            )
        if self.requires_pixels and self.image_encoder not in (None, PIXELS):
            raise InvalidInput(
                f"family={self.family!r} requires image_encoder='pixels', got "
                f"{self.image_encoder!r}. Remove image_encoder, or use family='linear'.",
                "model.image_encoder",
            )
        self.compute_class_weights(classes, np.arange(len(classes)))

    def compute_class_weights(
        self, classes: list[str], labels: Labels, row_weights: Floats | None = None
    ) -> Floats | None:
        """Return weights (classes,) for the training `labels`, as scikit-learn computes them."""
        if self.class_weight is None:
            return None
        if self.class_weight == "balanced":
            class_totals = np.bincount(labels, row_weights, len(classes))
            mean_total = class_totals.sum() / np.count_nonzero(class_totals)
            return np.asarray(mean_total / np.where(class_totals > 0, class_totals, 1))
        weights = np.ones(len(classes))
        for label, weight in self.class_weight.items():
            weights[find_class(classes, label, "model.class_weight")] = weight
        return weights

    def freeze_iteration_count(self, statistics: Row) -> Self:
        """Return a spec that trains for the iterations in `statistics`, without early stopping."""
        return self

    def find_unused_fields(self) -> dict[str, str]:
        """Return the fields that have no effect given the others, each with a suggestion."""
        return {}

    def get_effective_spec(self) -> Self:
        """Return a copy with the unused fields set to None, so that duplicates compare equal."""
        return self.model_copy(update=dict.fromkeys(self.find_unused_fields()))

    def list_setting_names(self) -> list[str]:
        """List the settings that a grid or a remedy can change."""
        return [name for name in type(self).model_fields if name != "family"]

    def get_setting(self, name: str) -> Any:
        return getattr(self, name)

    def apply_settings(self, settings: Row) -> Self:
        """Return a copy with these values, which need not be validated."""
        return self.model_copy(update=settings)

    def get_settings(self) -> Row:
        """Return the fields as flat values for a result row. A list is formatted as 128-128."""
        return {
            name: flatten_value(value)
            for name, value in self.get_effective_spec().model_dump().items()
        }

    @abstractmethod
    def get_label(self) -> str:
        """Return a short name for plots."""


@dataclass(frozen=True, eq=False)
class Model[SpecT: ModelSpec](ABC):
    """A fitted model. A subclass adds its parameters as fields."""

    spec: SpecT
    class_count: int  # 0 in a regression

    # Converts the table's columns to this family's features.
    encoder_type: ClassVar[type[Encoder]] = DenseEncoder

    @classmethod
    def get_encoder_type(cls, spec: SpecT) -> type[Encoder]:
        return cls.encoder_type

    @classmethod
    @abstractmethod
    def fit(
        cls, jobs: Sequence[TrainingJob[SpecT]], training_context: TrainingContext
    ) -> Iterator[tuple[int, TrainingResult]]:
        """Train jobs with equal batching keys. Yield each job's index and result."""

    @abstractmethod
    def predict(self, features: Floats) -> Floats:
        """Return probabilities (rows, classes) or standardized values (rows,)."""

    @abstractmethod
    def save(self) -> Arrays:
        """Return the arrays that `load` requires."""

    @classmethod
    @abstractmethod
    def load(cls, spec: SpecT, arrays: Arrays, class_count: int) -> Self:
        """Restore a model. `arrays` may also contain those of its encoder."""

    def iterate_epoch_models(self) -> Iterator[Self]:
        """Yield the model after each epoch, if the fit stored its parameters."""
        return iter(())
