"""The dependence check: whether shuffling a table's rows inflates scores, and what to keep apart.

Each experiment cross-validates the quick model twice: on shuffled folds, and on folds that keep
related rows together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Ints, Labels
from heldout_core.data import quick_model
from heldout_core.data.dependence_candidates import (
    MIN_ENTITY_COUNT,
    EntityKey,
    EntityScreen,
    compute_intraclass_correlations,
    find_time_keys,
    is_significant,
)
from heldout_core.data.feature_columns import choose_columns
from heldout_core.data.feature_schema import FeatureSchema, describe_features
from heldout_core.data.fold_comparison import INCONCLUSIVE, Comparison, compare_folds
from heldout_core.data.identifiers import (
    find_group_column,
    is_contiguous,
    is_numbering,
    is_person_name,
    is_shared_category_name,
    is_time_name,
    may_be_shared_identifier,
)
from heldout_core.data.quick_model import encode_targets, rank_columns
from heldout_core.data.row_keys import (
    combine_columns,
    encode_groups,
    is_sorted_by_class,
    isolate_missing,
    rank_within_strata,
)
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.sampling import RowSplitter
from heldout_core.data.spec import AUTO, DataSpec, SplitSpec
from heldout_core.data.split_rule import SplitRule, has_enough_groups_per_class, is_panel
from heldout_core.data.target_leakage import find_near_exact_leaks
from heldout_core.readers.table import Table

MIN_ROWS, MAX_SCREENED_ROWS, MAX_SCREENED_COLUMNS = 100, 6000, 300
BLOCK_COUNT, NEIGHBOURHOOD_SIZES = 24, (2, 8)
LONG_BLOCK_FACTOR, MIN_ZERO_SHARE = 3, 0.2
MIN_MEASUREMENT_CHANGES, OUTER_COLUMN_COUNT = 20, 20
MIN_SORTEDNESS, MAX_SORT_CHECK_ROWS, MAX_CLOCK_STEP_COUNT = 0.9, 20_000, 11
# New rows usually share a shop or a zone, so grouping by one takes this many tolerances.
SHARED_CATEGORY_TOLERANCES = 2
# An ID describes the dependence more exactly than an order, so it needs only this share.
MIN_ID_INCREASE_SHARE = 0.6
MIN_ROWS_PER_SHARED_VALUE = 15
MAX_FACTOR_LEVELS, MIN_ENUMERATED_SHARE = 12, 0.01
SHUFFLED: dict[str, Any] = {"group": None, "time": None, "adjacent_rows": "independent"}


@dataclass(frozen=True)
class _Experiment:
    split_fields: dict[str, Any]
    """The fields of `SplitSpec` that keep the related rows apart."""
    comparison: Comparison


@dataclass(frozen=True)
class DependenceCheck:
    table: Table
    """The rows that `rule` leaves unsealed, in file order, with one row of each set of copies."""
    rule: SplitRule
    """The rule that the columns' names and order suggest. It has no time column."""
    requested: SplitSpec
    key_columns: list[str]
    """The columns that the split may follow."""

    def choose_split(self) -> dict[str, Any]:
        """Return the fields of the rule's spec to change. This is all that the check discloses."""
        if len(self.table.frame) < MIN_ROWS or not self._feature_names or self._is_enumeration():
            return {}
        named_group = self._find_needed_identifier()
        if named_group and not self._compare_identifier(named_group).is_negligible:
            return {} if named_group == self.rule.spec.group else {"group": named_group}
        experiments = [*self._test_order_and_times(), *self._test_entities()]
        optimistic = [
            experiment for experiment in experiments if experiment.comparison.is_optimistic
        ]
        if optimistic:
            return SHUFFLED | self._choose_experiment(optimistic).split_fields
        return {} if named_group == self.rule.spec.group else {"group": named_group}

    def _choose_experiment(self, experiments: list[_Experiment]) -> _Experiment:
        """Prefer a time of which the entities form a panel, and else the largest increase."""
        frame = self.table.frame

        def get_weighted_increase(experiment: _Experiment) -> float:
            is_id = isinstance(experiment.split_fields.get("group"), str)
            return experiment.comparison.increase / (MIN_ID_INCREASE_SHARE if is_id else 1)

        best = max(experiments, key=get_weighted_increase)
        spec = self.rule.spec.model_copy(update=SHUFFLED | best.split_fields)
        if spec.group and not any(map(is_person_name, spec.group_columns)):
            groups = encode_groups(frame, spec.group_columns, spec.group_stem)
            for key in self._time_keys:
                if is_panel(groups, combine_columns(frame, key)):
                    return replace(best, split_fields={"time": _to_field(key)})
        return best

    # Repeating identifiers

    def _find_needed_identifier(self) -> str | None:
        """Return the likeliest repeating identifier that is not shown to be a shared category."""
        frame, confidences = self.table.frame, dict(self.rule.identifiers)
        name = self.rule.spec.group
        assert not isinstance(name, list)
        while name and self._is_shared_category(name):
            del confidences[name]
            name = find_group_column(
                frame, {name: confidences[name] for name in confidences if name in self.key_columns}
            )
            if name and not self._can_group(encode_groups(frame, [name])):
                return None
        return name

    def _is_shared_category(self, name: str) -> bool:
        groups = encode_groups(self.table.frame, [name])
        if not may_be_shared_identifier(name):
            return False
        if len(groups) < MIN_ROWS_PER_SHARED_VALUE * (groups.max() + 1):
            return False
        comparison = self._compare_identifier(name)
        if is_shared_category_name(name):
            return comparison.increase < SHARED_CATEGORY_TOLERANCES * comparison.tolerance
        # Rows that were collected entity by entity suggest that new rows are of new entities.
        return comparison.is_negligible and not is_contiguous(groups)

    def _compare_identifier(self, name: str) -> Comparison:
        if name not in self._identifier_comparisons:
            groups = encode_groups(self.table.frame, [name])
            self._identifier_comparisons[name] = self._compare_entities(EntityKey((name,)), groups)
        return self._identifier_comparisons[name]

    @cached_property
    def _identifier_comparisons(self) -> dict[str, Comparison]:
        return {}

    # Entities under any name

    def _test_entities(self) -> Iterator[_Experiment]:
        if self.requested.group != AUTO:
            return
        frame, types = self.table.frame, self.table.types
        sample = self._screened_sample
        screen = EntityScreen(
            sample,
            len(sample.frame) / len(frame),
            self._feature_names,
            rank_columns(_encode_cells(sample.frame, self._feature_names)),
            encode_targets(self._extract_labels(sample.frame)),
        )
        number_keys = {*self._feature_names, *self.rule.identifiers}
        if len(self.key_columns) > quick_model.MAX_COLUMNS:
            # The quick model omits columns of a wide table, whose IDs are usually near either end.
            number_keys.update(self.key_columns[:OUTER_COLUMN_COUNT])
            number_keys.update(self.key_columns[-OUTER_COLUMN_COUNT:])
        names = [
            name
            for name in self.key_columns
            if name not in self._identifier_comparisons
            and (name in number_keys or types[name] != "number")
        ]
        for key in screen.rank_keys(names):
            groups = encode_groups(frame, key.columns, key.stem)
            if not self._can_group(groups):
                continue
            if self.requested.adjacent_rows == "independent" and is_contiguous(groups):
                continue
            # A list keeps its columns as features, and a number may be a measurement.
            name = key.columns[0]
            is_id = types[name] != "number" or is_numbering(frame[name])
            group = name if is_id and len(key.columns) == 1 else list(key.columns)
            comparison = self._compare_entities(key, groups)
            yield _Experiment({"group": group, "group_stem": key.stem}, comparison)
            if comparison.is_optimistic:
                return

    def _can_group(self, groups: Ints) -> bool:
        target = self.table.frame[self.rule.target]
        return self.rule.task == "regression" or has_enough_groups_per_class(groups, target)

    def _compare_entities(self, key: EntityKey, groups: Ints) -> Comparison:
        """Omit the key and its synonyms, so that a useful category is no false positive."""
        frame, groups = self.table.frame, isolate_missing(groups)
        indices = quick_model.sample_groups(groups)
        names, units = self._feature_names, pd.factorize(groups[indices])[0]
        if not key.is_fingerprint:
            sample = frame.iloc[indices]
            names = [
                name
                for name in names
                if name not in key.columns
                and not (
                    self.table.types[name] != "number"
                    and np.array_equal(pd.factorize(sample[name])[0], units)
                )
            ]
        return self._compare_folds(indices, units, names, key.has_repeated_measures)

    # Adjacent rows and times

    def _test_order_and_times(self) -> Iterator[_Experiment]:
        if self.requested.adjacent_rows != AUTO:
            return
        frame = self.table.frame
        for key in self._time_keys:
            times = combine_columns(frame, key)
            is_file_order = bool((np.diff(times) > 0).all())
            if not is_file_order and (comparison := self._compare_sequence(times)):
                finest_key = next(other for other in self._time_keys if key[0] in other)
                yield _Experiment({"time": _to_field(finest_key)}, comparison)
                if comparison.is_optimistic:
                    return
        strata = self._find_sort_strata()
        # Rows of factors that are sorted by class are usually a listing, not a recording.
        if self._is_sorted_by_value(strata) or (strata.any() and self._count_combinations()):
            return
        if comparison := self._compare_sequence(rank_within_strata(strata), strata):
            yield _Experiment({"adjacent_rows": "together"}, comparison)

    @cached_property
    def _time_keys(self) -> list[tuple[str, ...]]:
        is_allowed = self.requested.time == AUTO and self.requested.adjacent_rows == AUTO
        return find_time_keys(self.table, self.key_columns)[:2] if is_allowed else []

    def _find_sort_strata(self) -> Ints:
        """Return the classes or categories by which the file is sorted, or else zeros.

        Blocks are cut within these, since withholding a whole category would be a false positive.
        """
        frame = self.table.frame
        labels = self._extract_labels(frame)
        if self.rule.task == "regression":
            # Counts and amounts may be sorted into zeros and others.
            is_zero = labels == 0
            labels = (is_zero & (is_zero.mean() >= MIN_ZERO_SHARE)).astype(np.intp)
        if is_sorted_by_class(labels):
            return labels
        for name in self._feature_names:
            if self.table.types[name] == "number" and not is_shared_category_name(name):
                continue
            codes = pd.factorize(frame[name], use_na_sentinel=False)[0]
            is_shared = codes.max() + 1 < MIN_ENTITY_COUNT or is_shared_category_name(name)
            if is_shared and is_contiguous(codes):
                return codes
        return np.zeros(len(frame), dtype=np.intp)

    def _is_sorted_by_value(self, strata: Ints) -> bool:
        """Whether the order only reflects the target, or a measurement within each stratum."""
        frame = self.table.frame
        order = np.argsort(strata, kind="stable")[:MAX_SORT_CHECK_ROWS]
        is_same_stratum = np.diff(strata[order]) == 0

        def compute_steps(name: str) -> Floats:
            return np.asarray(np.diff(frame[name].to_numpy()[order])[is_same_stratum])

        names = [
            name
            for name in self._feature_names
            if self.table.types[name] == "number" and not is_time_name(name)
        ]
        key_steps = [steps for steps in map(compute_steps, names) if _is_monotonic(steps)]
        if self.rule.task == "regression":
            target_steps = compute_steps(self.rule.target)
            # The target may be the last of several sort keys.
            tie_steps = [
                target_steps[steps == 0] for steps in key_steps if np.mean(steps == 0) > 0.5
            ]
            if any(map(_is_monotonic, [target_steps, *tie_steps])):
                return True
        return bool(strata.any()) and any(map(_is_measurement, key_steps))

    def _compare_sequence(self, times: Ints, strata: Ints | None = None) -> Comparison | None:
        """Compare with folds of interleaved blocks. None if that is no evidence of a leak."""
        indices = quick_model.sample_windows(times, 2 * BLOCK_COUNT)
        if strata is not None:
            indices = indices[np.argsort(strata[indices], kind="stable")]
        sample = self.table.frame.iloc[indices]
        targets = encode_targets(self._extract_labels(sample))
        screens = (
            compute_intraclass_correlations(np.arange(len(indices)) // size, targets)
            for size in NEIGHBOURHOOD_SIZES
        )
        if not any(is_significant(float(values.sum()), count) for values, count in screens):
            return None
        blocks = quick_model.assign_blocks(times[indices], BLOCK_COUNT)
        comparison = self._compare_folds(indices, blocks, self._feature_names)
        if strata is not None and self._has_sort_key(sample, strata):
            # The outer blocks force a model to extrapolate along that key, which is no leak.
            return comparison if comparison.is_clearly_optimistic else None
        if strata is None or comparison.is_optimistic:
            return comparison
        # A few long runs, such as ten subjects, span several blocks each.
        return self._compare_folds(indices, blocks // LONG_BLOCK_FACTOR, self._feature_names)

    def _has_sort_key(self, sample: pd.DataFrame, strata: Ints) -> bool:
        """Whether a feature, other than the one that defines `strata`, nearly sorts `sample`."""
        codes = _encode_cells(sample, self._feature_names)
        return any(
            _is_monotonic(steps) and np.count_nonzero(steps) > strata.max()
            for steps in np.diff(codes, axis=0).T
        )

    def _is_enumeration(self) -> bool:
        """Whether the rows list combinations of a few factors, as a designed experiment's do."""
        combination_count = self._count_combinations()
        return (
            0 < MIN_ENUMERATED_SHARE * combination_count <= len(self.table.frame)
            and not self._screened_sample.frame.duplicated(self._feature_names).any()
        )

    def _count_combinations(self) -> int:
        """Count the possible rows if every feature has few levels. Otherwise return 0."""
        level_counts = self._screened_sample.frame[self._feature_names].nunique().tolist()
        return math.prod(level_counts) if max(level_counts) <= MAX_FACTOR_LEVELS else 0

    # The quick model's inputs

    def _compare_folds(
        self, indices: Ints, units: Ints, names: Sequence[str], adds_unit_intercepts: bool = False
    ) -> Comparison:
        sample = replace(self.table, frame=self.table.frame.iloc[indices])
        labels = self._extract_labels(sample.frame)
        class_count = 0 if self.rule.task == "regression" else labels.max() + 1
        feature_schema = FeatureSchema(
            target=self.rule.target,
            classes=list(map(str, range(class_count))),
            features=describe_features(sample, names, None),
        )
        if not names or len(np.unique(units)) < quick_model.FOLD_COUNT:
            return INCONCLUSIVE
        values, _ = feature_schema.encode(sample.frame, {})
        # A column that leaks the target would make both errors vanish, and hide the increase.
        leaks = find_near_exact_leaks(
            UnsealedRows(feature_schema, values, labels, len(labels), units)
        )
        values[:, [feature.name in leaks for feature in feature_schema.features]] = 0
        return compare_folds(rank_columns(values), labels, units, adds_unit_intercepts)

    def _extract_labels(self, frame: pd.DataFrame) -> Labels:
        target = frame[self.rule.target]
        return target.to_numpy() if self.rule.task == "regression" else pd.factorize(target)[0]

    @cached_property
    def _screened_sample(self) -> Table:
        frame = self.table.frame
        indices = np.random.default_rng(0).permutation(len(frame))[:MAX_SCREENED_ROWS]
        return replace(self.table, frame=frame.iloc[np.sort(indices)])

    @cached_property
    def _feature_names(self) -> list[str]:
        """The default features of a shuffled split, so that `features` moves no test row."""
        sample, rule = self._screened_sample, self.rule
        names = [
            name
            for name, column_type in sample.types.items()
            if column_type not in ("text", "image") and name not in (rule.target, rule.spec.column)
        ]
        names = names[:: len(names) // MAX_SCREENED_COLUMNS + 1]
        if len(names) > quick_model.MAX_COLUMNS:
            targets = encode_targets(self._extract_labels(sample.frame))
            indices = quick_model.select_columns(_encode_cells(sample.frame, names), targets)
            names = [names[index] for index in indices]
        kept_names = [*names, rule.target]
        sample = replace(
            sample,
            frame=sample.frame[kept_names],
            types={name: sample.types[name] for name in kept_names},
        )
        identifiers = {name: rule.identifiers[name] for name in names if name in rule.identifiers}
        shuffled_rule = replace(rule.replace_spec(SHUFFLED), identifiers=identifiers)
        splitter = RowSplitter(rule.encode_strata(sample.frame))
        return choose_columns(sample, DataSpec(dataset=""), shuffled_rule, splitter)[0]


def _is_monotonic(steps: Floats) -> bool:
    signs = np.nan_to_num(np.sign(steps))
    return bool(abs(signs.sum()) > MIN_SORTEDNESS * np.count_nonzero(signs))


def _is_measurement(steps: Floats) -> bool:
    """Whether a sorted column is irregular or has many tied values, unlike a counter or a clock."""
    change_count = np.count_nonzero(steps)
    has_ties = MIN_MEASUREMENT_CHANGES <= change_count < len(steps) / 2
    return bool(has_ties or len(np.unique(steps.round(6))) > MAX_CLOCK_STEP_COUNT)


def _encode_cells(frame: pd.DataFrame, names: Sequence[str]) -> Floats:
    """Return (rows, names): numbers as they are, and the ranks of other cells."""
    return np.column_stack(
        [
            frame[name]
            if frame[name].dtype.kind == "f"
            else pd.factorize(frame[name], sort=True)[0]
            for name in names
        ]
    ).astype(float)


def _to_field(key: tuple[str, ...]) -> str | list[str]:
    return key[0] if len(key) == 1 else list(key)
