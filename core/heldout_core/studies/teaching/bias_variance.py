"""The bias-variance study, which refits one model on many training sets."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from heldout_core.arrays import Floats
from heldout_core.data.sampling import derive_seed
from heldout_core.data.synthetic import SYNTHETIC, SyntheticProblem
from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.formatting import format_number
from heldout_core.models.base import ModelSpec
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.plotting.plots import Plot
from heldout_core.schema import Row
from heldout_core.studies.averaging import Trial
from heldout_core.studies.best_model import ModelChoice
from heldout_core.studies.context import StudyContext
from heldout_core.studies.resampled import Candidate, RowCount, ScoredCandidate
from heldout_core.studies.results import ResultRow, StudyRow, StudySummary
from heldout_core.studies.study import StudyInputs
from heldout_core.studies.sweep import Sweep, accepts_grid
from heldout_core.studies.teaching.base import (
    TeachingStudy,
    TeachingSummary,
    extend_row,
    group_trials,
)
from heldout_core.studies.teaching.bias_variance_plots import (
    build_decomposition_panels,
    build_fitted_curves,
    get_candidate_name,
)
from heldout_core.studies.teaching.decomposition import (
    Decomposition,
    compute_errors,
    convert_labels_to_points,
    convert_outputs_to_points,
    decompose_error,
)

# The predictions of all rounds are held in memory, so the scored rows may be subsampled.
MAX_PREDICTION_CELLS = 20_000_000
SYNTHETIC_SCORED_ROW_COUNT = 4000
FULL_MODE_REPEATS = 200

Resampling = Literal["bootstrap", "fresh"]


class BiasVarianceRow(Decomposition, ResultRow):
    """A candidate's mean scores, and the decomposition of its expected loss."""


class BiasVarianceSummary(TeachingSummary):
    best: BiasVarianceRow | None
    """The row with the lowest `expected_loss`."""
    loss: Literal["brier", "squared_error"]
    """The loss that is decomposed."""
    resampling: Resampling
    """Where the training sets came from."""
    rounds: int
    """The number of training sets."""
    bias_includes_noise: bool
    """True if the true function is unknown, so that `bias2` includes the label noise."""


class BiasVariance(TeachingStudy):
    """Squared error or the Brier score, split into bias², variance and, where known, noise."""

    kind: Literal["bias_variance"] = "bias_variance"
    model: ModelChoice = LinearSpec()
    """The model to refit."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """For any of the model's fields, the values to try."""
    resampling: Resampling | None = None
    """Where training sets come from. By default `fresh` for a built-in synthetic problem."""
    train_size: RowCount | None = None
    """Rows in each training set. By default all, or a synthetic problem's own small number."""
    folds: int | None = Field(default=None, ge=2, le=100)
    """Score on K-fold over the training rows, with all rounds in each fold."""
    repeats: int = Field(default=50, ge=2, le=1000)
    """The rounds: how many training sets are drawn. 200 in full mode."""
    seeds: int = Field(default=2, ge=1, le=1000)
    """How many seeds a network tries on each training set. Two suffice for `variance_seed`."""

    row_type: ClassVar[type[StudyRow]] = BiasVarianceRow
    summary_type: ClassVar[type[StudySummary]] = BiasVarianceSummary
    guide: ClassVar[str] = (
        "The model was refitted on many training sets. Bias is the error of their mean "
        "prediction, and variance how far they scatter around it. Flexibility trades one for the "
        "other."
    )

    def accepts_best(self, model: ModelSpec) -> bool:
        return not self.grid or accepts_grid(model, self.grid)

    def resolve_unset_fields(self, context: StudyContext) -> Self:
        if context.mode == "full" and "repeats" not in self.model_fields_set:
            return self.model_copy(update={"repeats": FULL_MODE_REPEATS})
        return self

    def resolve_defaults(self, context: StudyContext) -> Self:
        default_resampling = "fresh" if context.synthetic and not self.folds else "bootstrap"
        update: Row = {"resampling": self.resampling or default_resampling}
        if update["resampling"] == "fresh":
            if not context.synthetic:
                raise InvalidInput(
                    "resampling='fresh' requires a built-in synthetic data set with its default "
                    "target and features. Use resampling='bootstrap'.",
                    "resampling",
                )
            if self.folds:
                message = f"folds={self.folds} conflicts with resampling='fresh'. Remove folds."
                raise InvalidInput(message, "folds")
            default_size = min(
                SYNTHETIC[context.synthetic].default_train_size, context.train_row_count
            )
            update["train_size"] = self.train_size or default_size
        if self.grid:
            update["grid"] = self._make_sweep().resolve_defaults(context).grid
        if not self.model.is_seeded:
            update["seeds"] = 1
        study = self.resolve_unset_fields(context).model_copy(update=update)
        return super(BiasVariance, study).resolve_defaults(context)

    def _make_sweep(self) -> Sweep:
        return Sweep(model=self.model, grid=self.grid, train_size=self.train_size, folds=self.folds)

    def list_candidates(self, context: StudyContext) -> list[Candidate]:
        if self.grid:
            return self._make_sweep().list_candidates(context)
        return [Candidate(self.model, self.train_size)]

    def _get_synthetic_problem(self, context: StudyContext) -> SyntheticProblem | None:
        return SYNTHETIC[str(context.synthetic)] if self.resampling == "fresh" else None

    def _build_sampling_spec(
        self, context: StudyContext, candidate: Candidate, repeat: int, folds: int | None, fold: int
    ) -> SamplingSpec:
        """Every round uses the folds of repeat 0, so that all are scored on the same rows."""
        sampling = super()._build_sampling_spec(context, candidate, 0, folds, fold)
        seed = derive_seed(context.seed, repeat + 1, fold, 0, 1)
        if self.resampling == "fresh":
            return sampling.model_copy(update={"fresh": context.synthetic, "seed": seed})
        return sampling.model_copy(update={"bootstrap": seed})

    def compute_rows(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> list[ScoredCandidate]:
        return [
            extend_row(scored, **self._decompose_loss(context, scored, inputs).model_dump())
            for scored in scored_candidates
        ]

    def _decompose_loss(
        self, context: StudyContext, scored: ScoredCandidate, inputs: StudyInputs
    ) -> Decomposition:
        if not scored.is_fitted:
            # Omitting only the failed rounds would underestimate the variance.
            return Decomposition()
        if problem := self._get_synthetic_problem(context):
            values = problem.draw_rows(SYNTHETIC_SCORED_ROW_COUNT, context.seed)[0]
            targets = problem.function(values)[:, None]
            outputs = inputs.predict_values([trial.fit for trial in scored.trials], values)
            errors = [compute_errors(_group_rounds(scored.trials, outputs), targets)]
            units = np.arange(len(values))
            noise = problem.compute_noise_variance(values)
            decomposition = decompose_error(errors, units, noise)
        else:
            rows = inputs.rows
            errors = []
            fold_indices = []
            cells_per_row = self.repeats * (self.folds or 1) * (context.class_count + 4)
            max_row_count = MAX_PREDICTION_CELLS // cells_per_row
            for trials in group_trials(scored.trials, "fold"):
                scored_indices = trials[0].fit.sampling.draw_indices(rows).scored
                indices = np.random.default_rng(0).permutation(scored_indices)[:max_row_count]
                fold_indices.append(indices)
                targets = convert_labels_to_points(rows.labels[indices], context.class_count)
                outputs = inputs.predict_scored_rows([trial.fit for trial in trials], indices)
                errors.append(compute_errors(_group_rounds(trials, outputs), targets))
            indices = np.concatenate(fold_indices)
            decomposition = decompose_error(
                errors, inputs.rows.get_units(indices), None, rows.get_weights(indices)
            )
        if self.model.is_seeded and self.seeds == 1:
            decomposition.variance_data = decomposition.variance_seed = None
        return decomposition

    def build_summary(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> BiasVarianceSummary:
        fitted = [scored for scored in scored_candidates if scored.is_fitted]
        best = min(fitted, key=lambda scored: scored.row["expected_loss"], default=None)
        return BiasVarianceSummary(
            best=BiasVarianceRow.model_validate(best.row) if best else None,
            loss="brier" if context.class_count else "squared_error",
            resampling=self.resampling or "bootstrap",
            rounds=self.repeats,
            bias_includes_noise=self.resampling != "fresh",
            text=self._format_text(context, best),
        )

    def _format_text(self, context: StudyContext, best: ScoredCandidate | None) -> str:
        if best is None:
            return "Some fits of every setting failed, so there is no loss to decompose."
        row, is_fresh = best.row, self.resampling == "fresh"
        source = "fresh training sets" if is_fresh else "bootstrap samples"
        grid_clause = ""
        if self.grid:
            grid_clause = f"is lowest at {get_candidate_name(best, self.grid)}, where it "
        noise_clause = f" plus noise {format_number(row['noise'])}" if is_fresh else ""
        sentences = [
            f"Over {self.repeats} {source} of {row['train_size']:,} rows, the expected "
            f"{_get_loss_name(context)} {grid_clause}is {format_number(row['expected_loss'])}: "
            f"bias² {format_number(row['bias2'])} plus variance {format_number(row['variance'])}"
            f"{noise_clause}."
        ]
        if row["variance"] > 0:
            fraction = row["variance"] / row["expected_loss"]
            sentences.append(
                f"Variance is {fraction:.1%} of it, which averaging fits would remove."
            )
        if row["variance_seed"]:
            fraction = row["variance_seed"] / row["variance"]
            sentences.append(f"The seed causes {fraction:.0%} of the variance, the data the rest.")
        sentences.append(
            "No model can remove the noise."
            if is_fresh
            else "The bias includes the noise in the labels, which a table cannot tell from it."
        )
        return " ".join(sentences)

    def build_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate]
    ) -> dict[str, Plot]:
        panels = build_decomposition_panels(
            scored_candidates, self.grid, _get_loss_name(context), self.resampling == "fresh"
        )
        return {"parts": Plot(title=f"{self.name}: {self.repeats} training sets", panels=panels)}

    def build_model_plots(
        self, context: StudyContext, scored_candidates: list[ScoredCandidate], inputs: StudyInputs
    ) -> dict[str, Plot]:
        problem = self._get_synthetic_problem(context)
        fitted = [scored for scored in scored_candidates if scored.is_fitted]
        if problem is None or not fitted:
            return {}
        title = f"{self.name}: fits on fresh training sets, around the truth"
        panels = build_fitted_curves(fitted, self.grid, problem, inputs)
        return {"curves": Plot(title=title, panels=panels)}


def _get_loss_name(context: StudyContext) -> str:
    return "Brier score" if context.class_count else "squared error"


def _group_rounds(trials: list[Trial], outputs: Iterator[Floats]) -> Iterator[list[Floats]]:
    """Yield each round's points, with one array per seed. `trials` are sorted by round."""
    for round_trials in group_trials(trials, "repeat"):
        yield [convert_outputs_to_points(next(outputs)) for _ in round_trials]
