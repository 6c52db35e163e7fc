"""Row sampling under a run's split rule: stratified, by group, and in time order.

Stratified splits without groups use scikit-learn, unless that would omit a class.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split

from heldout_core.arrays import Floats, Ints, Labels, Mask

TIME_CUT_CANDIDATE_COUNT = 49
TIME_BLOCK_COUNT = 12
# scikit-learn puts every row in a Python list, which takes seconds for each subset of more rows.
MAX_SCIKIT_LEARN_SUBSET_ROWS = 1_000_000


@dataclass(frozen=True)
class RowSplitter:
    """Each field has one integer per row. All methods return indices into these rows."""

    strata: Ints  # the class, or 0 in a regression
    groups: Ints | None = None  # rows of one group are never separated
    times: Ints | None = None  # time ranks; rows of one rank are never separated

    def select_rows(self, indices: Ints) -> Self:
        optional_arrays = self.groups, self.times
        return type(self)(
            self.strata[indices],
            *(None if array is None else array[indices] for array in optional_arrays),
        )

    def get_units(self) -> Ints:
        """Return each row's sampling unit, numbered from 0: its group, its time block or itself."""
        if self.groups is not None:
            return np.unique(self.groups, return_inverse=True)[1]
        if self.times is None:
            return np.arange(len(self.strata))
        blocks = np.sort(self.times).searchsorted(self.times) * TIME_BLOCK_COUNT // len(self.times)
        return np.unique(blocks, return_inverse=True)[1]

    def split_in_two(self, size: int, seed: int, min_remaining: int = 1) -> tuple[Ints, Ints]:
        """Return about `size` rows, and the remainder with at least `min_remaining` units."""
        indices = np.arange(len(self.strata))
        if size in (0, len(indices)):
            return indices[:size], indices[size:]
        if self.times is not None and self.groups is not None:
            return _split_by_time_and_group(
                self.times, self.groups, size / len(indices), seed, min_remaining
            )
        if self.times is not None:
            is_selected = _mask_earliest_rows(self.times, size, 1, min_remaining)
        elif scikit_learn_split := self._split_with_scikit_learn(size, seed):
            return scikit_learn_split
        else:
            unit_of_row, sizes, _, quantiles = self._shuffle_units(seed)
            order = np.argsort(quantiles, kind="stable")
            is_selected = np.isin(
                unit_of_row, order[: _count_leading_units(sizes[order], size, 1, min_remaining)]
            )
        return indices[is_selected], indices[~is_selected]

    def draw_subset(self, size: int, seed: int) -> Ints:
        """Return exactly `size` rows from the whole time range. Only the last group is partial."""
        if self.groups is None:
            if len(self.strata) > max(size, MAX_SCIKIT_LEARN_SUBSET_ROWS):
                return _draw_stratified_sample(self.strata, size, seed)
            return RowSplitter(self.strata).split_in_two(size, seed)[0]
        unit_of_row, _, _, quantiles = self._shuffle_units(seed)
        return np.sort(np.lexsort((unit_of_row, quantiles[unit_of_row]))[:size])

    def draw_bootstrap(self, size: int, seed: int) -> Ints:
        """Return exactly `size` rows of units drawn with replacement. Only the last is partial."""
        units = self.get_units()
        sizes = np.bincount(units)
        drawn_units = np.random.default_rng(seed).integers(len(sizes), size=size)
        ends = sizes[drawn_units].cumsum()
        draw_of_row = ends.searchsorted(np.arange(size), "right")
        offsets_from_end = ends[draw_of_row] - np.arange(size)
        rows_by_unit = np.argsort(units, kind="stable")
        unit_ends = sizes.cumsum()[drawn_units[draw_of_row]]
        return np.asarray(rows_by_unit[unit_ends - offsets_from_end])

    def get_fold(self, fold_count: int, fold_index: int, seed: int) -> tuple[Ints, Ints]:
        """Return a fold's training and scored indices. With `times`, training rows come first."""
        indices = np.arange(len(self.strata))
        if self.times is not None:
            block_size = len(indices) // (fold_count + 1)
            end = len(indices) - (fold_count - 1 - fold_index) * block_size
            available = indices[
                _mask_earliest_rows(self.times, end, fold_index + 2, fold_count - 1 - fold_index)
            ]
            train, scored = self.select_rows(available).split_in_two(
                len(available) - block_size, seed
            )
            return available[train], available[scored]
        scored = self._assign_folds(fold_count, seed) == fold_index
        return indices[~scored], indices[scored]

    def _split_with_scikit_learn(self, size: int, seed: int) -> tuple[Ints, Ints] | None:
        class_counts = np.unique(self.strata, return_counts=True)[1]
        row_count = len(self.strata)
        if (
            self.groups is not None
            or class_counts.min() < 2
            or min(size, row_count - size) < len(class_counts)
        ):
            return None
        strata = self.strata if len(class_counts) > 1 else None
        first, second = train_test_split(
            np.arange(row_count), train_size=size, stratify=strata, random_state=seed
        )
        return (first, second) if len(np.unique(self.strata[first])) == len(class_counts) else None

    def _assign_folds(self, fold_count: int, seed: int) -> Ints:
        class_counts = np.unique(self.strata, return_counts=True)[1]
        if self.groups is None and class_counts.min() >= fold_count:
            fold_indices = np.empty(len(self.strata), dtype=np.intp)
            splitter_class = StratifiedKFold if len(class_counts) > 1 else KFold
            splits = splitter_class(fold_count, shuffle=True, random_state=seed).split(
                self.strata, self.strata
            )
            for fold_index, (_, scored) in enumerate(splits):
                fold_indices[scored] = fold_index
            return fold_indices
        unit_of_row, sizes, unit_strata, quantiles = self._shuffle_units(seed)
        # Round-robin assignment by class, large groups first, balances classes and fold sizes.
        # Sizes are binned by powers of two, so that another seed gives other folds.
        order = np.lexsort((quantiles, -np.log2(sizes).astype(int), unit_strata))
        fold_indices = np.empty(len(sizes), dtype=np.intp)
        fold_indices[order] = np.arange(len(sizes)) % fold_count
        return fold_indices[unit_of_row]

    def _shuffle_units(self, seed: int) -> tuple[Ints, Ints, Ints, Floats]:
        """Return each row's unit (a group, or the row), and each unit's size, stratum and quantile.

        A unit's quantile is the fraction of its shuffled stratum that precedes its middle, so the
        units below any quantile are a stratified sample. One unit of each stratum has quantile 0,
        so the first part contains every class. A group's stratum is its rarest class.
        """
        units = np.arange(len(self.strata)) if self.groups is None else self.groups
        _, unit_of_row, sizes = np.unique(units, return_inverse=True, return_counts=True)
        frequency_ranks = np.bincount(self.strata).argsort(kind="stable").argsort()
        unit_strata = np.full(len(sizes), len(frequency_ranks))
        quantiles = np.empty(len(sizes))
        np.minimum.at(unit_strata, unit_of_row, frequency_ranks[self.strata])
        generator = np.random.default_rng(seed)
        for stratum in np.unique(unit_strata):
            members = generator.permutation(np.flatnonzero(unit_strata == stratum))
            totals = np.cumsum(sizes[members])
            midpoints = totals - sizes[members] * generator.uniform(0.25, 0.75)
            quantiles[members] = midpoints / totals[-1]
            quantiles[members[0]] = 0
        return unit_of_row, sizes, unit_strata, quantiles


def _draw_stratified_sample(strata: Ints, size: int, seed: int) -> Ints:
    """Return `size` sorted rows: one of each stratum, and the others in proportion to the rest."""
    counts = np.bincount(strata)
    minimums = (counts > 0) & (size >= np.count_nonzero(counts))
    cumulative_counts = (counts - minimums).cumsum()
    quota_ends = cumulative_counts * (size - minimums.sum()) // cumulative_counts[-1]
    quotas = minimums + np.diff(quota_ends, prepend=0)
    # A stable sort of short integers is a radix sort.
    order = strata.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    generator = np.random.default_rng(seed)
    samples = [
        generator.choice(members, quota, replace=False, shuffle=False)
        for members, quota in zip(np.split(order, counts.cumsum()[:-1]), quotas, strict=True)
    ]
    return np.sort(np.concatenate(samples))


def _count_leading_units(sizes: Ints, row_count: int, min_count: int, min_remaining: int) -> int:
    """Return the number of leading units whose total size is closest to `row_count`."""
    closest_count = int(np.abs(np.cumsum(sizes) - row_count).argmin()) + 1
    return min(max(min(closest_count, len(sizes) - min_remaining), min_count), len(sizes))


def _mask_earliest_rows(times: Ints, row_count: int, min_count: int, min_remaining: int) -> Mask:
    """Return a mask of about `row_count` rows, which are all earlier than the other rows."""
    distinct_times, sizes = np.unique(times, return_counts=True)
    time_count = _count_leading_units(sizes, row_count, min_count, min_remaining)
    return np.asarray(times <= distinct_times[time_count - 1])


def _split_by_time_and_group(
    times: Ints, groups: Ints, fraction: float, seed: int, min_remaining: int
) -> tuple[Ints, Ints]:
    """Return the earlier rows of some groups and the later rows of the others. Drop other rows.

    The cuts in time and in the groups maximize the retained rows, with `fraction` in the first
    part.
    """
    _, unit_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    tie_breakers = np.random.default_rng(seed).random(len(sizes))
    best_size = 0.0
    first = np.ones(len(times), dtype=bool)
    second = np.zeros(len(times), dtype=bool)
    levels = np.append(np.linspace(0, 1, TIME_CUT_CANDIDATE_COUNT + 2)[1:-1], fraction)
    cut_times = np.unique(np.quantile(times, levels, method="lower"))
    for cut_time in cut_times if len(sizes) > min_remaining else ():
        is_early = times <= cut_time
        early_counts = np.bincount(unit_of_row, is_early)
        order = np.lexsort((tie_breakers, -early_counts / sizes))
        late_counts = (sizes - early_counts)[order]
        retained_sizes = np.minimum(
            early_counts[order].cumsum() / fraction,
            (late_counts.sum() - late_counts.cumsum()) / (1 - fraction),
        )[: len(sizes) - min_remaining]
        if (max_size := retained_sizes.max()) > best_size:
            is_first = np.isin(unit_of_row, order[: retained_sizes.argmax() + 1])
            best_size = max_size
            first = is_first & is_early
            second = ~is_first & ~is_early
    return np.flatnonzero(first), np.flatnonzero(second)


def add_label_noise(labels: Labels, class_count: int, fraction: float, seed: int) -> Labels:
    """Change the class of `fraction` of the rows, or add noise with `fraction` of the variance."""
    # Use a separate random stream, since `seed` also draws the rows and the initial weights.
    generator = np.random.default_rng(derive_seed(seed, 0, 0, 0, 1))
    if not class_count:
        return np.asarray(
            labels + generator.normal(0, np.sqrt(fraction) * labels.std(), len(labels))
        )
    is_changed = generator.permutation(len(labels)) < round(fraction * len(labels))
    return np.asarray(
        (labels + is_changed * generator.integers(1, class_count, len(labels))) % class_count
    )


def derive_seed(seed: int, *path: int) -> int:
    """Return an independent seed for each `path`. A path of zeros returns `seed`."""
    return int(np.random.SeedSequence([seed, *path]).generate_state(1)[0]) if any(path) else seed
