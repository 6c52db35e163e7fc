"""What a study knows of its run while it plans fits."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from heldout_core.data.image_encoding import PIXELS
from heldout_core.data.sampling import derive_seed
from heldout_core.evaluation.metrics import (
    DECISION_METRICS,
    Metric,
)
from heldout_core.evaluation.thresholds import ThresholdRule
from heldout_core.fitting.fit import Fit, SamplingSpec, format_model_id
from heldout_core.models.base import ModelSpec, ProblemSize
from heldout_core.models.cost import Cost
from heldout_core.models.ensemble import EnsembleSpec
from heldout_core.models.external.spec import ExternalSpec
from heldout_core.models.families import get_cost
from heldout_core.schema import Row, StoredModel
from heldout_core.studies.image_context import ImageContext

LARGE_TRAIN_ROW_COUNT = 40_000


class StudyContext(StoredModel):
    """The sizes and settings of a run that planning needs. It holds no data."""

    run_id: str
    seed: int
    mode: Literal["fast", "full"]
    metric: Metric
    train_row_count: int
    max_fold_count: int
    validation_row_count: int
    column_count: int
    feature_count: int | None = None
    number_count: int | None = None
    classes: list[str]
    """The classes; none in a regression."""
    is_imbalanced: bool = False
    suits_log_target: bool = False
    threshold: ThresholdRule | None = None
    """The rule from the run's spec, if it has one."""
    is_time_ordered: bool = False
    single_class_fraction: float = 0.0
    """A fit on a smaller fraction of the earliest unsealed rows would have one class."""
    is_image_data: bool = False
    """Whether the features are pixels alone, unless a model names another image encoder."""
    image_shape: tuple[int, ...] | None = None
    """The shape of the pixels, if the only feature is an image."""
    images: ImageContext | None = None
    grouped_by: Literal["groups", "copies"] | None = None
    """Which related rows the split keeps in one partition, if the unsealed rows have any."""
    synthetic: str | None = None
    """The built-in problem that the rows come from, if its function is known."""
    best_fit: Fit | None = Field(default=None, exclude=True)
    """While a study that uses `"best"` runs: the fit that it stands for."""
    study_specs: list[Row] = Field(default=[], exclude=True, repr=False)
    """While a study runs: the fields of all the run's studies."""
    stored_fits: dict[str, Fit] = Field(default={}, exclude=True, repr=False)
    """The run's stored fits, by the key that each would get if it were new."""

    @property
    def class_count(self) -> int:
        return len(self.classes)

    @property
    def budget_factor(self) -> float:
        """Scales time budgets. Fits on a large table take about twice their estimates."""
        return 0.5 if self.train_row_count >= LARGE_TRAIN_ROW_COUNT else 1.0

    @property
    def shown_metrics(self) -> list[str]:
        """The two metrics that plots show. Accuracy is uninformative for imbalanced classes."""
        if not self.classes:
            # The loss is in squared units.
            return ["rmse", "mae" if self.metric == "mae" else "r2"]
        if self.metric != "loss":
            return ["loss", self.metric]
        if self.is_imbalanced:
            return ["loss", "average_precision"]
        return ["loss", "accuracy"]

    @property
    def row_metrics(self) -> list[str]:
        """The metrics that are a mean over rows, which allows paired comparisons by row."""
        return ["loss", "accuracy" if self.classes else "mae"]

    def get_final_threshold(self, model: ModelSpec) -> ThresholdRule:
        """Return a binary finalist's threshold rule, unless the test evaluation overrides it.

        The user's estimator is judged by the decisions of its `predict`, which the user will get.
        """
        is_tuned = self.is_imbalanced and not isinstance(model, ExternalSpec)
        return self.threshold or self.ranking_threshold or ThresholdRule.get_default(is_tuned)

    @property
    def ranking_threshold(self) -> ThresholdRule | None:
        """The threshold rule for ranking by a decision metric, which must match the test's."""
        if self.metric not in DECISION_METRICS:
            return None
        is_tuned = self.is_imbalanced and self.metric in ("f1", "macro_f1")
        return self.threshold or (
            ThresholdRule.get_default(is_imbalanced=True) if is_tuned else None
        )

    def uses_backbone(self, image_encoder: str | None = None) -> bool:
        """Whether a model with this `image_encoder` field is fitted on embeddings."""
        return self.images is not None and (image_encoder or self.images.default_encoder) != PIXELS

    def get_remedy_backbone(self, image_encoder: str | None) -> str | None:
        """Return the backbone that a diagnosis tries on a model with this `image_encoder` field."""
        if self.images is None or self.uses_backbone(image_encoder):
            return None
        return self.images.remedy_backbone

    def resolve_model[SpecT: ModelSpec](self, model: SpecT) -> SpecT:
        """Return a copy with the defaults that depend on the data."""
        if self.images is None:
            return model.resolve_defaults(self.is_image_data)
        if isinstance(model, EnsembleSpec):
            estimators = [self.resolve_model(estimator) for estimator in model.estimators]
            return model.model_copy(update={"estimators": estimators})
        default_encoder = PIXELS if model.requires_pixels else self.images.default_encoder
        name = (
            None if model.trivial or model.is_external else model.image_encoder or default_encoder
        )
        model = model.model_copy(update={"image_encoder": name})
        return model.resolve_defaults(name == PIXELS and self.image_shape is not None)

    def resolve_fit(
        self, model: ModelSpec, seed: int, sampling: SamplingSpec, threshold: ThresholdRule | None
    ) -> Fit:
        """Return the stored fit with these settings, or else a new one. All planning uses this."""
        model = self.resolve_model(model).get_effective_spec()
        members = self.list_members(model, seed, sampling)
        fit = Fit(
            model=model,
            seed=seed if model.is_seeded or sampling.bagged_folds else 0,
            sampling=sampling,
            threshold=threshold,
            dependencies=tuple(member.key for member in members),
        )
        return self.stored_fits.get(fit.key, fit)

    def list_members(self, model: ModelSpec, seed: int, sampling: SamplingSpec) -> list[Fit]:
        if isinstance(model, EnsembleSpec):
            return [
                self.resolve_fit(member, seed, sampling, self.ranking_threshold)
                for member in model.estimators
            ]
        return [
            self.resolve_fit(model, derive_seed(seed, fold.fold), fold, None)
            for fold in sampling.list_fold_specs()
        ]

    def add_dependencies(self, fits: Iterable[Fit]) -> list[Fit]:
        """Return `fits` and all the fits that they combine, each once."""
        members: dict[str, Fit] = {}
        fits = list(fits)
        for fit in fits:
            for member in self.add_dependencies(
                self.list_members(fit.model, fit.seed, fit.sampling)
            ):
                members[member.key] = member.model_copy(update={"is_candidate": False})
        return list((members | {fit.key: fit for fit in fits}).values())

    def attach_stored_fits(self, fits: Iterable[Fit]) -> Self:
        """Return a copy in which `resolve_fit` finds these fits, whichever release stored them."""
        context = self.model_copy(update={"stored_fits": {}})
        # Members come first, since their keys are hashed into the key of what combines them.
        for fit in sorted(fits, key=lambda fit: fit.depth):
            new_key = context.resolve_fit(fit.model, fit.seed, fit.sampling, fit.threshold).key
            context.stored_fits[new_key] = fit.model_copy(update={"is_candidate": True})
        return context

    def count_source_rows(self, fit: Fit) -> int:
        """Count the rows that the fit's folds or subsets are drawn from."""
        if fit.sampling.includes_validation:
            return self.train_row_count + self.validation_row_count
        return self.train_row_count

    def get_problem_size(self, fit: Fit) -> ProblemSize:
        row_count = fit.sampling.count_training_rows(self.count_source_rows(fit))
        return self.make_problem_size(row_count, fit.model.image_encoder)

    def make_problem_size(self, row_count: int, image_encoder: str | None = None) -> ProblemSize:
        # The stored counts are those of the default image encoder.
        added_count = 0
        if self.images and image_encoder:
            widths = self.images.widths
            added_count = widths[image_encoder] - widths[self.images.default_encoder]
        return ProblemSize(
            row_count,
            self.column_count + added_count,
            self.class_count,
            self.feature_count and self.feature_count + added_count,
            self.number_count and self.number_count + added_count,
            self.image_shape,
        )

    def estimate_seconds(self, fit: Fit) -> float:
        """Estimate the time to encode, train and score. Requires a fit without dependencies."""
        cost = self.get_cost(fit)
        scored_row_count = self.count_scored_rows(fit)
        return cost.estimate_seconds() + cost.estimate_overhead_seconds(scored_row_count)

    def count_scored_rows(self, fit: Fit) -> int:
        folds = fit.sampling.folds
        return self.count_source_rows(fit) // folds if folds else self.validation_row_count

    def get_cost(self, fit: Fit) -> Cost[ModelSpec]:
        """Requires a fit without dependencies."""
        return get_cost(fit.model, self.get_problem_size(fit))

    def get_model_id(self, fit: Fit) -> str:
        return format_model_id(self.run_id, fit.key)
