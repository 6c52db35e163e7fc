"""Finding the columns that may relate a table's rows: keys of entities, and times.

These are cheap screens. An experiment in `dependence` decides on what they propose.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Ints
from heldout_core.data.identifiers import (
    find_time_components,
    is_calendar_time,
    is_contiguous,
    is_shared_category_name,
    is_time_name,
)
from heldout_core.data.quick_model import sum_by_group
from heldout_core.data.row_keys import combine_columns, extract_stems, isolate_missing
from heldout_core.readers.table import Table

MIN_ENTITY_COUNT, MIN_ROWS_PER_ENTITY, MAX_ENTITY_SHARE = 12, 1.8, 0.2
# An intraclass correlation must exceed this value, and this many standard errors.
MIN_CORRELATION, MIN_Z_SCORE = 0.03, 3.0
MAX_STEM_SEGMENTS, MAX_ID_LENGTH = 5, 100
FINGERPRINT_COLUMN_COUNT, MAX_NEIGHBOUR_SHARE = 3, 0.5
MAX_SINGLE_KEYS, MAX_SQUARED_SIZE_VARIATION = 2, 2
MIN_OCCASION_COUNT, MIN_OCCASION_DENSITY = 3, 0.5
MAX_ATTRIBUTE_COUNT, ATTRIBUTE_START_COUNT, MIN_ATTRIBUTE_AGREEMENT = 8, 2, 0.1
MIN_TIME_COUNT, MAX_MISSING_TIME_SHARE = 8, 0.01


@dataclass(frozen=True)
class EntityKey:
    """Rows that agree in `columns`, or in the first `stem` segments of one, are one entity."""

    columns: tuple[str, ...]
    stem: int | None = None
    is_fingerprint: bool = False
    """Whether a model that recognizes the entities by `columns` counts as optimistic."""
    has_repeated_measures: bool = False
    """Whether each entity has one row at each of several times, as in repeated measures."""


def compute_intraclass_correlations(groups: Ints, values: Floats) -> tuple[Floats, float]:
    """Return each centered column's mean product over the pairs in a group, and the pair count."""
    sizes = np.bincount(groups)
    pair_count = float(sizes @ (sizes - 1)) / 2
    products = (sum_by_group(groups, values) ** 2).sum(axis=0) - (values**2).sum(axis=0)
    return products / max(2 * pair_count, 1), pair_count


def is_significant(correlation: float, pair_count: float) -> bool:
    return correlation >= MIN_CORRELATION and correlation**2 * pair_count >= MIN_Z_SCORE**2


def find_time_keys(table: Table, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the columns, and sets of columns such as year, month and day, that hold a time."""
    frame = table.frame
    names = [name for name in names if table.types[name] in ("number", "date")]
    components = find_time_components([name for name in names if table.types[name] == "number"])
    keys = [tuple(components)] if len(components) > 1 else []
    keys += [
        (name,)
        for name in names
        if (table.types[name] == "date" or is_time_name(name)) and is_calendar_time(frame[name])
    ]
    return [
        key
        for key in keys
        if frame[list(key)].isna().any(axis=1).mean() <= MAX_MISSING_TIME_SHARE
        and combine_columns(frame, key).max() + 1 >= MIN_TIME_COUNT
    ]


@dataclass(frozen=True)
class EntityScreen:
    """Ranks keys by how much the rows of one entity resemble each other."""

    sample: Table
    sample_fraction: float
    feature_names: list[str]
    features: Floats
    """(rows, feature_names), standardized."""
    targets: Floats
    """(rows, outputs), with a total variance of 1."""

    def rank_keys(self, names: Sequence[str]) -> list[EntityKey]:
        """Return the keys in the columns `names` that pass the screen, the most promising first."""
        frame, types = self.sample.frame, self.sample.types
        codes: dict[str, Ints] = {
            name: pd.factorize(frame[name], sort=True)[0]
            for name in names
            if types[name] != "date"
            and not is_time_name(name)
            and not is_shared_category_name(name)
        }
        time_codes = [pd.factorize(frame[name])[0] for name in names if is_time_name(name)]
        groups_by_key = {}
        for name, column_codes in codes.items():
            has_repeated_measures = any(
                _has_one_row_per_time(column_codes, times) for times in time_codes
            )
            is_fingerprint = has_repeated_measures or is_contiguous(column_codes)
            groups_by_key[EntityKey((name,), None, is_fingerprint, has_repeated_measures)] = (
                column_codes
            )
        groups_by_key |= dict(self._list_stems(codes))
        attributes = {name: codes[name] + 1 for name in codes if name in self.feature_names}
        for columns in self._list_attribute_sets(attributes):
            groups_by_key[EntityKey(columns, is_fingerprint=True)] = combine_columns(frame, columns)
        scores, seen_partitions = {}, set()
        # Of keys that give the same groups, a category is an ID and the others are its attributes.
        for key in sorted(groups_by_key, key=self._get_preference):
            partition = pd.factorize(groups_by_key[key])[0].tobytes()
            if partition not in seen_partitions and (
                score := self._score_key(key, groups_by_key[key])
            ):
                seen_partitions.add(partition)
                scores[key] = score
        # A set of attributes may divide an entity that one column identifies, so it comes last.
        single_keys, composite_keys = (
            [
                key
                for key in sorted(scores, key=lambda key: -scores[key])
                if is_composite == (len(key.columns) > 1)
            ]
            for is_composite in (False, True)
        )
        return single_keys[:MAX_SINGLE_KEYS] + composite_keys[:1]

    def _get_preference(self, key: EntityKey) -> tuple[int, bool, bool]:
        name = key.columns[0]
        is_number = self.sample.types[name] == "number"
        return len(key.columns), is_number, is_number and bool((self.sample.frame[name] % 1).any())

    def _has_enough_repeats(self, groups: Ints) -> bool:
        sizes = np.bincount(groups)
        other_row_count = sizes @ (sizes - 1) / len(groups) / self.sample_fraction
        return bool(1 + other_row_count >= MIN_ROWS_PER_ENTITY)

    def _score_key(self, key: EntityKey, codes: Ints) -> float:
        """Shuffling is optimistic only if an entity's rows share their target and some features."""
        groups = isolate_missing(codes)
        sizes = np.bincount(groups)
        if (
            codes.max() + 1 < MIN_ENTITY_COUNT
            or sizes.max() > MAX_ENTITY_SHARE * len(groups)
            or not self._has_enough_repeats(groups)
        ):
            return 0
        is_composite = len(key.columns) > 1
        # Entities have similar sizes, unlike the cells of a cross-tabulation.
        if is_composite and sizes.var() > MAX_SQUARED_SIZE_VARIATION * sizes.mean() ** 2:
            return 0
        correlations, pair_count = compute_intraclass_correlations(groups, self.targets)
        target_correlation = float(correlations.sum())
        if key.is_fingerprint and not is_composite:
            return 1 + target_correlation
        if not is_significant(target_correlation, pair_count):
            return 0
        features = self.features[
            :, [is_composite or name not in key.columns for name in self.feature_names]
        ]
        correlations = compute_intraclass_correlations(groups, features)[0]
        if not is_composite:
            # Neighbouring values of a measurement have similar rows too. Those of an ID do not.
            sums = sum_by_group(groups, features)
            neighbour_correlations = (sums[1:] * sums[:-1]).sum(axis=0) / (sizes[1:] @ sizes[:-1])
            correlations[neighbour_correlations > MAX_NEIGHBOUR_SHARE * correlations] = 0
        strongest = np.sort(correlations)[-FINGERPRINT_COLUMN_COUNT:]
        fingerprint = strongest.sum() / FINGERPRINT_COLUMN_COUNT
        if not is_significant(float(fingerprint), pair_count):
            return 0
        return min(target_correlation, 1) * min(float(fingerprint), 1)

    def _list_stems(self, codes: dict[str, Ints]) -> Iterator[tuple[EntityKey, Ints]]:
        for name, column_codes in codes.items():
            if self.sample.types[name] == "number" or column_codes.max() < 2 * MIN_ENTITY_COUNT:
                continue
            column = self.sample.frame[name]
            head = column.iloc[:100].dropna()
            if head.str.len().max() > MAX_ID_LENGTH or head.str.contains(r"\d").mean() < 0.9:
                continue
            for segment_count in range(1, MAX_STEM_SEGMENTS + 1):
                stems = pd.factorize(extract_stems(column, segment_count), sort=True)[0]
                if stems.max() == column_codes.max():
                    break
                yield EntityKey((name,), segment_count), stems

    def _list_attribute_sets(self, codes: dict[str, Ints]) -> Iterator[tuple[str, ...]]:
        """Yield sets of columns, such as age and sex, that may identify an entity without an ID.

        A set grows by the column on which its equal rows agree most often beyond chance.
        """
        pair_counts = {name: _count_equal_pairs(codes[name]) for name in codes}
        names = sorted(
            (name for name in codes if self._has_enough_repeats(codes[name])),
            key=lambda name: pair_counts[name],
        )
        row_count = len(self.targets)
        chance = {name: pair_counts[name] / (row_count * (row_count - 1)) for name in names}
        names = [name for name in names if chance[name] < 0.9]
        found_count = 0
        for first_name in names[:MAX_ATTRIBUTE_COUNT]:
            columns, groups = [first_name], codes[first_name]
            while len(columns) < MAX_ATTRIBUTE_COUNT:
                pair_count, agreements = _count_equal_pairs(groups), {}
                for name in names:
                    if name not in columns:
                        share = _count_equal_pairs(groups * (row_count + 1) + codes[name])
                        agreements[name] = (share / pair_count - chance[name]) / (1 - chance[name])
                best_name = max(agreements, key=lambda name: agreements[name], default=None)
                if best_name is None or agreements[best_name] < MIN_ATTRIBUTE_AGREEMENT:
                    break
                refined_groups = pd.factorize(groups * (row_count + 1) + codes[best_name])[0]
                if not self._has_enough_repeats(refined_groups):
                    break
                columns, groups = [*columns, best_name], refined_groups
            if len(columns) > 1:
                yield tuple(name for name in codes if name in columns)
                found_count += 1
            if found_count == ATTRIBUTE_START_COUNT:
                return


def _has_one_row_per_time(codes: Ints, times: Ints) -> bool:
    """Whether no pair of a code and a time repeats, although most possible pairs occur."""
    time_count = times.max() + 1
    return bool(
        time_count >= MIN_OCCASION_COUNT
        and len(codes) >= MIN_OCCASION_DENSITY * (codes.max() + 1) * time_count
        and _count_equal_pairs(codes * (time_count + 1) + times) == 0
    )


def _count_equal_pairs(codes: Ints) -> int:
    """Count the ordered pairs of different rows with equal `codes`."""
    sizes = np.bincount(pd.factorize(codes)[0])
    return int(sizes @ (sizes - 1))
