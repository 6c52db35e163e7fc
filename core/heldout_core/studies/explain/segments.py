"""Weak segments: short rules whose rows have a high error, found on half of the held-out rows.

The other half confirms them, so the number of rules that were tried does not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from heldout_core.arrays import Floats, Ints, Mask, normalize_weights
from heldout_core.evaluation.metrics import compute_row_scores
from heldout_core.fitting.predictions import Predictions
from heldout_core.studies.explain.association import rank_columns
from heldout_core.studies.explain.conditions import BIN_COUNT, Binning, list_bin_sets
from heldout_core.studies.explain.variables import Column

MAX_SEGMENTS, MAX_CONDITIONS, BEAM_WIDTH = 5, 3, 3
MAX_COLUMNS = 100
MAX_SEARCH_CELLS = 400_000
MIN_ROWS, MIN_FRACTION, MAX_FRACTION = 10, 0.005, 0.55
# A rule's score is its squared z statistic, less a penalty for each value that it names. In
# large samples any refinement is significant, so a value also costs a fraction of the score.
VALUE_PENALTY, VALUE_DISCOUNT = 6.0, 0.93
# The probability that rows with a uniform error get any segment.
SIGNIFICANCE_LEVEL = 0.01
MIN_ERROR_RATIO = 1.25
# A segment that lies mostly within earlier ones would repeat them.
MIN_NEW_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class Condition:
    variable_index: int
    is_included: Mask  # (BIN_COUNT,)


@dataclass(frozen=True, eq=False)
class Rule:
    conditions: tuple[Condition, ...]
    value_count: int
    score: float


@dataclass(frozen=True, eq=False)
class Segment:
    condition: str
    columns: list[str]
    is_member: Mask  # over the held-out rows


def find_segments(
    columns: Sequence[Column], predictions: Predictions, generator: np.random.Generator
) -> list[Segment]:
    """Return the confirmed segments. Each is searched among the rows that earlier ones left."""
    rows, indices = predictions.rows, predictions.indices
    is_regression = predictions.outputs.ndim == 1
    errors = compute_row_scores(
        predictions.outputs, predictions.labels, "mae" if is_regression else "loss"
    )
    errors = errors / (errors.max() or 1)
    # Residuals have long tails, which would cost the search and the test most of their power.
    statistics = np.sqrt(errors) if is_regression else errors
    weights = normalize_weights(predictions.weights)
    weights = np.ones(len(indices)) if weights is None else weights
    units = rows.get_units(indices)
    is_searched = (generator.permutation(units.max() + 1) % 2 == 0)[units]
    searched = generator.permutation(np.flatnonzero(is_searched))
    if len(columns) > MAX_COLUMNS:
        ranking = rank_columns(columns, rows, indices[searched], statistics[searched, None])
        columns = ranking[:MAX_COLUMNS]
    if not (variables := [variable for column in columns for variable in column.variables]):
        return []
    searched = searched[: MAX_SEARCH_CELLS // len(variables)]
    binnings, bins = [], np.empty((len(searched), len(variables)), dtype=np.intp)
    for index, variable in enumerate(variables):
        values = variable.decode(rows.values, indices[searched])
        binnings.append(Binning.fit(variable, values))
        bins[:, index] = binnings[-1].assign_bins(values)

    segments: list[Segment] = []
    is_unsearched, is_unexplained = np.ones((2, len(indices)), dtype=bool)
    for _ in range(MAX_SEGMENTS):
        remaining = is_unsearched[searched]
        positions = searched[remaining]
        search = _RuleSearch(binnings, bins[remaining], statistics[positions], weights[positions])
        if (rule := search.find_best_rule()) is None:
            break
        segment = _apply_rule(rule, binnings, predictions)
        is_unsearched &= ~segment.is_member
        tested = ~is_searched & is_unexplained
        is_member = segment.is_member
        if (
            _is_significant(is_member[tested], statistics[tested], weights[tested], units[tested])
            and _has_high_error(is_member[tested], errors[tested], weights[tested])
            and _has_high_error(is_member, errors, weights)
            and is_member.mean() <= MAX_FRACTION
            and is_unexplained[is_member].mean() >= MIN_NEW_FRACTION
            and not any(_is_variant(segment, earlier) for earlier in segments)
        ):
            segments.append(segment)
            is_unexplained &= ~segment.is_member
    return segments


@dataclass(frozen=True)
class _RuleSearch:
    binnings: list[Binning]
    bins: Ints  # (rows, variables)
    errors: Floats
    weights: Floats

    def find_best_rule(self) -> Rule | None:
        """Beam search. A rule is extended only by conditions that raise its score."""
        if len(self.errors) < 2 * MIN_ROWS or self.errors.min() == self.errors.max():
            return None
        beam, rules = [Rule((), 0, 0)], []
        for _ in range(MAX_CONDITIONS):
            extensions = [extension for rule in beam for extension in self._extend_rule(rule)]
            beam = sorted(extensions, key=lambda rule: -rule.score)[:BEAM_WIDTH]
            rules += beam
        return max(rules, key=lambda rule: rule.score, default=None)

    def _extend_rule(self, rule: Rule) -> list[Rule]:
        """Return the best extension by each variable that `rule` does not have yet."""
        row_count, variable_count = self.bins.shape
        is_member = np.ones(row_count, dtype=bool)
        for condition in rule.conditions:
            is_member &= condition.is_included[self.bins[:, condition.variable_index]]
        deviations = self.weights * (self.errors - np.average(self.errors, weights=self.weights))
        cells = (self.bins[is_member] + BIN_COUNT * np.arange(variable_count)).ravel()
        statistics = np.array(
            [
                np.bincount(
                    cells, np.repeat(terms[is_member], variable_count), variable_count * BIN_COUNT
                )
                for terms in (np.ones(row_count), np.square(self.weights), deviations)
            ]
        ).reshape(3, variable_count, BIN_COUNT)
        variance = np.square(deviations).sum() / np.square(self.weights).sum()
        min_count = max(MIN_ROWS, MIN_FRACTION * row_count)
        used_indices = {condition.variable_index for condition in rule.conditions}
        indices_by_shape: dict[tuple[bool, int], list[int]] = {}
        for index, binning in enumerate(self.binnings):
            if index not in used_indices:
                shape = binning.variable.categories is not None, len(binning.levels)
                indices_by_shape.setdefault(shape, []).append(index)
        extensions = []
        for shape, indices in indices_by_shape.items():
            bin_sets, value_counts = list_bin_sets(*shape)
            value_counts = value_counts + rule.value_count
            counts, squared_weights, sums = np.tensordot(statistics[:, indices], bin_sets, (2, 1))
            is_eligible = (counts >= min_count) & (counts <= MAX_FRACTION * row_count) & (sums > 0)
            variances = variance * squared_weights * (1 - counts / row_count)
            scores = np.square(sums) / np.where(is_eligible, variances, np.inf)
            scores = scores * VALUE_DISCOUNT**value_counts - VALUE_PENALTY * value_counts
            for position in np.flatnonzero(scores.max(axis=1) > rule.score):
                best = scores[position].argmax()
                conditions = *rule.conditions, Condition(indices[position], bin_sets[best])
                extensions.append(Rule(conditions, value_counts[best], scores[position, best]))
        return extensions


def _apply_rule(rule: Rule, binnings: list[Binning], predictions: Predictions) -> Segment:
    is_member = np.ones(len(predictions.indices), dtype=bool)
    phrases, column_names = [], []
    for condition in rule.conditions:
        binning = binnings[condition.variable_index]
        values = binning.variable.decode(predictions.rows.values, predictions.indices)
        is_included = condition.is_included[binning.assign_bins(values)]
        is_member &= is_included
        phrases.append(binning.describe_bins(condition.is_included, values[is_included]))
        column_names.append(binning.variable.column)
    return Segment(" and ".join(phrases), [*dict.fromkeys(column_names)], is_member)


def _is_variant(first: Segment, second: Segment) -> bool:
    """Whether the rules differ only in their thresholds, and share rows."""
    return {*first.columns} == {*second.columns} and bool(first.is_member[second.is_member].any())


def _has_high_error(is_member: Mask, errors: Floats, weights: Floats) -> bool:
    inside, outside = (
        np.average(errors[mask], weights=weights[mask]) for mask in (is_member, ~is_member)
    )
    return bool(inside >= MIN_ERROR_RATIO * outside)


def _is_significant(is_member: Mask, errors: Floats, weights: Floats, units: Ints) -> bool:
    """Apply a one-sided Welch test, clustered by unit, with Bonferroni's correction."""
    means = []
    unit_counts = []
    influences = np.zeros(len(errors))
    for sign, mask in (1, is_member), (-1, ~is_member):
        unit_counts.append(np.count_nonzero(np.bincount(units[mask])))
        if unit_counts[-1] < 2:
            return False
        shares = weights[mask] / weights[mask].sum()
        means.append(shares @ errors[mask])
        correction = np.sqrt(unit_counts[-1] / (unit_counts[-1] - 1))
        influences[mask] = sign * correction * shares * (errors[mask] - means[-1])
    standard_error = np.linalg.norm(np.bincount(units, influences))
    quantile = stdtrit(min(unit_counts) - 1, 1 - SIGNIFICANCE_LEVEL / MAX_SEGMENTS)
    return bool(means[0] - means[1] > quantile * standard_error)
