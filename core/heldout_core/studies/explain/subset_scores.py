"""Scores on subsets of the held-out rows: segments, and the values of a `group_by` column."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from heldout_core.arrays import Mask
from heldout_core.evaluation.metrics import Metric, Scorer, convert_to_loss
from heldout_core.fitting.predictions import Predictions
from heldout_core.studies.explain.schema import GroupScore, WeakSegment
from heldout_core.studies.explain.segments import Segment


@dataclass(frozen=True)
class SubsetScorer:
    predictions: Predictions
    scorer: Scorer
    metric: Metric

    def score_segments(self, segments: list[Segment]) -> list[WeakSegment]:
        """Omit a segment that has a higher loss but no worse score, since it would mislead."""
        results = []
        for segment in segments:
            score, loss = self._score_rows(segment.is_member)
            score_elsewhere, loss_elsewhere = self._score_rows(~segment.is_member)
            if score is None or score_elsewhere is None:
                is_worse = True
            else:
                is_worse = convert_to_loss(self.metric, score - score_elsewhere) > 0
            if is_worse:
                results.append(
                    WeakSegment(
                        condition=segment.condition,
                        columns=segment.columns,
                        row_count=int(segment.is_member.sum()),
                        score=score,
                        score_elsewhere=score_elsewhere,
                        loss=loss,
                        loss_elsewhere=loss_elsewhere,
                    )
                )
        return sorted(
            results, key=lambda row: row.row_count * ((row.loss_elsewhere or 0) - (row.loss or 0))
        )

    def score_groups(self, name: str, values: pd.Series[str]) -> list[GroupScore]:
        """`values` is categorical, with one label for each unsealed row."""
        codes = values.cat.codes.to_numpy()[self.predictions.indices]
        results = []
        for code in np.unique(codes):
            subset = self.predictions.select(is_member := codes == code)
            estimator = subset.build_interval_estimator()
            low, high = estimator.estimate_intervals(subset.outputs, self.scorer)[self.metric]
            score, loss = self._score_rows(is_member)
            results.append(
                GroupScore(
                    column=name,
                    display_name=self.predictions.rows.feature_schema.get_column_name(name),
                    value=values.cat.categories[code],
                    row_count=len(subset.indices),
                    score=score,
                    score_low=low,
                    score_high=high,
                    loss=loss,
                )
            )
        return results

    def _score_rows(self, is_member: Mask) -> tuple[float | None, float | None]:
        scores = self.predictions.select(is_member).compute_scores(self.scorer, "validation")
        return scores[f"validation_{self.metric}"], scores["validation_loss"]
