"""The study that explains a model: the columns it uses, where it fails, and doubtful labels."""

import math
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from heldout_core import limits
from heldout_core.arrays import Ints
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import Metric, Scorer
from heldout_core.fitting.fit import MAX_DEPTH, Fit, SamplingSpec
from heldout_core.fitting.predictions import Predictions
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.gallery import has_images
from heldout_core.plotting.plots import Plot
from heldout_core.schema import Row
from heldout_core.studies.averaging import build_result_row
from heldout_core.studies.best_model import BEST, ModelChoice
from heldout_core.studies.context import StudyContext
from heldout_core.studies.explain.held_out_model import load_held_out_model
from heldout_core.studies.explain.importance import (
    ImportanceMetric,
    beats_constant,
    compute_importances,
)
from heldout_core.studies.explain.label_issues import find_label_issues
from heldout_core.studies.explain.partial_dependence import compute_partial_dependences
from heldout_core.studies.explain.plots import build_dependence_panel, build_importance_bars
from heldout_core.studies.explain.schema import ExplainSummary, FeatureImportance, LabelIssue
from heldout_core.studies.explain.segments import find_segments
from heldout_core.studies.explain.subset_scores import SubsetScorer
from heldout_core.studies.explain.variables import Column, list_columns
from heldout_core.studies.results import StudySummary
from heldout_core.studies.search.budget import BUDGET_SECONDS, build_sampling
from heldout_core.studies.study import FitResults, StudyInputs, StudyOutput, StudySpec
from heldout_core.studies.unsealed_images import UnsealedImages

# Folds may take a search's budget. Beside a search, or on images, they may take this fraction.
SEARCH_BUDGET_FRACTION = 0.2
# The estimated seconds for predicting edited rows grow with the root of the row count.
SECONDS_PER_ROOT_ROW, MAX_PREDICTION_SECONDS = 0.005, 1.0
MIN_PREDICTED_ROWS, MAX_PREDICTED_ROWS = 2_500, 100_000
MODE_FACTORS = {"fast": 1, "full": 4}
DEPENDENCE_COUNT, DEPENDENCE_FRACTION = 3, 0.15
MAX_SUMMARY_ISSUES, MAX_FILE_ISSUES = 1_000, 10_000


class Explain(StudySpec):
    """A model's important columns, weak segments and doubtful labels, on held-out rows."""

    kind: Literal["explain"] = "explain"
    model: ModelChoice = BEST  # type: ignore[assignment]
    """The model to explain."""
    group_by: list[str] = Field(default=[], max_length=limits.GROUP_BY_COLUMNS)
    """Columns for whose values the scores are given separately. They need not be features."""

    summary_type: ClassVar[type[StudySummary]] = ExplainSummary
    guide: ClassVar[str] = (
        "Importance is what the model relies on, not what causes the target. A weak segment may "
        "need more rows or another column, or may be harder by nature."
    )

    def resolve_defaults(self, context: StudyContext) -> Self:
        if not context.validation_row_count and context.max_fold_count < 2:
            raise InvalidInput(
                "An explain study requires validation rows or 2 folds, but the split has 0 "
                f"validation rows and allows {context.max_fold_count} folds. Raise "
                "split.validation above 0."
            )
        return self.model_copy(update={"model": context.resolve_model(self.model)})

    def plan(self, context: StudyContext, fit_results: FitResults) -> list[Fit]:
        fit = self._plan_fit(context)
        return [] if fit.key in fit_results else [fit.model_copy(update={"is_candidate": False})]

    def summarize(self, context: StudyContext, inputs: StudyInputs) -> StudyOutput:
        fit = self._plan_fit(context)
        result = inputs.fit_results[fit.key]
        fields: Row = {
            "best": None,
            "metric": choose_score_metric(context),
            "importance_metric": _choose_importance_metric(context),
            "checked_rows": 0,
            "beats_baseline": False,
            "feature_importances": [],
            "segments": [],
            "group_scores": [],
            "label_issue_count": 0,
            "label_issues": [],
            "notes": [],
        }
        artifacts = Artifacts()
        if result.state == "fitted":
            predictions = inputs.get_predictions(fit)
            scorer = Scorer(inputs.feature_schema.positive, result.metrics.get("threshold"))
            subset_scorer = SubsetScorer(predictions, scorer, fields["metric"])
            fields["checked_rows"] = len(predictions.indices)
            fields["beats_baseline"] = beats_constant(predictions)
            fields["notes"] = _list_row_notes(context, fit, predictions)
            if not (inputs.feature_schema.image_shape or context.image_shape):
                columns = list_columns(inputs.feature_schema)
                importances = self._explain_columns(
                    context, inputs, columns, predictions, artifacts
                )
                fields["feature_importances"] = importances
                if len(importances) < len(columns):
                    fields["notes"].append(
                        f"Of {len(columns):,} columns, only the {len(importances)} that are most "
                        "associated with the predictions or the target were permuted."
                    )
                segments = find_segments(columns, predictions, np.random.default_rng(context.seed))
                fields["segments"] = subset_scorer.score_segments(segments)
            fields["group_scores"] = [
                row
                for name in dict.fromkeys(self.group_by)
                for row in subset_scorer.score_groups(name, inputs.store.load_grouping()[name])
            ]
            if has_images(inputs.feature_schema):
                self._add_image_errors(context, inputs, fit, artifacts)
            fields |= self._check_labels(inputs, predictions, artifacts)
        for name in "feature_importances", "segments", "group_scores":
            if fields[name]:
                artifacts.tables[f"{self.slug}.{name}"] = [row.model_dump() for row in fields[name]]
        rows = [build_result_row(fit, context.get_model_id(fit), result)]
        return StudyOutput(self.build_result(rows, ExplainSummary(**fields), None), artifacts)

    def _plan_fit(self, context: StudyContext) -> Fit:
        """Return a fit bagged over folds of all unsealed rows, or if that is slow a single fit."""
        best_fit = context.best_fit
        if best_fit and best_fit.sampling.bagged_folds:
            return best_fit

        def resolve_fit(sampling: SamplingSpec) -> Fit:
            return context.resolve_fit(
                self.model, context.seed, sampling, context.ranking_threshold
            )

        if context.max_fold_count < 2:
            return best_fit or resolve_fit(SamplingSpec())
        sampling = build_sampling(context, is_single_fold=False)
        size = best_fit.sampling.size if best_fit else None
        bagged_fit = resolve_fit(sampling.model_copy(update={"size": size}))
        seconds = sum(
            context.estimate_seconds(fit)
            for fit in context.add_dependencies([bagged_fit])
            if not fit.dependencies
        )
        max_seconds: float = BUDGET_SECONDS[context.mode]
        has_search = any(fit.depth == MAX_DEPTH for fit in context.stored_fits.values())
        if best_fit and (has_search or context.is_image_data):
            max_seconds *= SEARCH_BUDGET_FRACTION
        if seconds <= max_seconds:
            return bagged_fit
        if context.validation_row_count:
            return best_fit or resolve_fit(SamplingSpec())
        return resolve_fit(build_sampling(context, is_single_fold=True))

    def _explain_columns(
        self,
        context: StudyContext,
        inputs: StudyInputs,
        columns: list[Column],
        predictions: Predictions,
        artifacts: Artifacts,
    ) -> list[FeatureImportance]:
        """Return the importances, and add their plot and the partial dependences to `artifacts`."""
        fits = {fit.key: fit for fit in context.stored_fits.values()}
        model = load_held_out_model(self._plan_fit(context), fits, inputs.store)
        seconds = min(
            SECONDS_PER_ROOT_ROW * math.sqrt(len(inputs.rows.labels)), MAX_PREDICTION_SECONDS
        )
        row_budget = MODE_FACTORS[context.mode] * int(
            np.clip(seconds / model.estimate_row_seconds(), MIN_PREDICTED_ROWS, MAX_PREDICTED_ROWS)
        )
        metric, generator = _choose_importance_metric(context), np.random.default_rng(context.seed)
        groups = compute_importances(columns, model, predictions, metric, row_budget, generator)
        artifacts.plots[f"{self.slug}.feature_importances"] = Plot(
            title="How much the model relies on each column, with 95% intervals",
            panels=[build_importance_bars(groups, metric)],
        )
        top_groups = [group.columns for group in groups if (group.low or 0) > 0][:DEPENDENCE_COUNT]
        curves = compute_partial_dependences(
            top_groups, model, predictions, int(DEPENDENCE_FRACTION * row_budget), generator
        )
        if curves:
            artifacts.plots[f"{self.slug}.partial_dependence"] = Plot(
                title="How the mean prediction moves with the most important columns",
                panels=[build_dependence_panel(curve, inputs.feature_schema) for curve in curves],
            )
        return [
            FeatureImportance(
                column=column.name,
                display_name=column.label,
                importance=group.importance,
                importance_low=group.low,
                importance_high=group.high,
                permuted_with=[other.name for other in group.columns if other is not column],
                row_count=group.row_count,
            )
            for group in groups
            for column in group.columns
        ]

    def _add_image_errors(
        self, context: StudyContext, inputs: StudyInputs, fit: Fit, artifacts: Artifacts
    ) -> None:
        """The best fit's own predictions agree with its reported scores, and its folds' do not."""
        fit = context.best_fit or fit
        threshold = inputs.fit_results[fit.key].metrics.get("threshold")
        UnsealedImages(inputs.store).add_errors(
            artifacts,
            self.slug,
            inputs.get_predictions(fit),
            Scorer(inputs.feature_schema.positive, threshold),
        )

    def _check_labels(
        self, inputs: StudyInputs, predictions: Predictions, artifacts: Artifacts
    ) -> Row:
        """Return the summary's fields, and add the longer table and any images to `artifacts`."""
        suspects = find_label_issues(predictions.outputs, predictions.labels)
        if not len(suspects):
            return {}
        listed = predictions.select(suspects[:MAX_FILE_ISSUES])
        issues = describe_issues(listed, inputs.store.load_row_numbers()[listed.indices])
        if has_images(inputs.feature_schema):
            images = UnsealedImages(inputs.store)
            names = images.get_names(listed.indices)
            issues = [name | issue for name, issue in zip(names, issues, strict=True)]
            images.add_label_issues(artifacts, self.slug, listed)
        artifacts.tables[f"{self.slug}.label_issues"] = issues
        return {
            "label_issue_count": len(suspects),
            "label_issues": [LabelIssue(**issue) for issue in issues[:MAX_SUMMARY_ISSUES]],
        }


def choose_score_metric(context: StudyContext) -> Metric:
    """R² depends on a subset's own variance, so it cannot compare subsets."""
    if context.metric not in ("loss", "r2"):
        return context.metric
    return "accuracy" if context.classes else "rmse"


def _choose_importance_metric(context: StudyContext) -> ImportanceMetric:
    if context.classes:
        return "loss"
    return "mae" if context.metric == "mae" else "rmse"


def _list_row_notes(context: StudyContext, fit: Fit, predictions: Predictions) -> list[str]:
    notes = []
    checked_count, row_count = len(predictions.indices), len(predictions.rows.labels)
    if checked_count < row_count:
        if not fit.sampling.bagged_folds:
            description = "the validation rows, since folds of this model would be slow"
        elif context.is_time_ordered:
            description = "the latest, each predicted from earlier rows"
        else:
            description = "one random fold, since more folds would be slow"
        notes.append(
            f"Checked {checked_count:,} of {row_count:,} training and validation rows: "
            f"{description}."
        )
    if predictions.rows.feature_schema.image_shape:
        notes.append("Single pixels get no importance and no segments.")
    return notes


def describe_issues(predictions: Predictions, row_numbers: Ints) -> list[Row]:
    labels, outputs = predictions.labels, predictions.outputs
    columns = {"row": row_numbers, "given_label": labels, "predicted_label": outputs}
    if outputs.ndim == 2:
        feature_schema = predictions.rows.feature_schema
        classes, names = feature_schema.typed_classes, np.array(feature_schema.get_class_names())
        columns |= {
            "given_label": classes[labels],
            "predicted_label": classes[outputs.argmax(axis=1)],
            "given_probability": outputs[np.arange(len(labels)), labels],
            "predicted_probability": outputs.max(axis=1),
            "given_name": names[labels],
            "predicted_name": names[outputs.argmax(axis=1)],
        }
    cells = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in cells]
