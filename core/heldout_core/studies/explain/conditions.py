"""Conditions on one variable, as sets of its bins, and their wording."""

from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Self

import numpy as np

from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.studies.explain.variables import Variable

BIN_COUNT = 32
# Rare categories share a bin, which only a negation includes.
OTHER_BIN, MISSING_BIN = BIN_COUNT - 2, BIN_COUNT - 1
QUANTILES = np.array([0.01, 0.025, *np.linspace(0.05, 0.95, 19), 0.975, 0.99])


@dataclass(frozen=True, eq=False)
class Binning:
    variable: Variable
    levels: Floats
    """The categories that have a bin, or else each bin's inclusive upper edge but the last's."""

    @classmethod
    def fit(cls, variable: Variable, values: Floats) -> Self:
        values = np.sort(values[~np.isnan(values)])
        levels, counts = np.unique(values, return_counts=True)
        if variable.categories is not None:
            frequent = np.argsort(-counts, kind="stable")[:OTHER_BIN]
            return cls(variable, levels[np.sort(frequent)])
        if len(levels) <= OTHER_BIN:
            return cls(variable, levels)
        edges = np.unique(values[(QUANTILES * len(values)).astype(int)])
        return cls(variable, _round_edges(edges))

    def assign_bins(self, values: Floats) -> Ints:
        bins = self.levels.searchsorted(values)
        if self.variable.categories is not None:
            bins[np.append(self.levels, np.nan)[bins] != values] = OTHER_BIN
        bins[np.isnan(values)] = MISSING_BIN
        return bins

    def describe_bins(self, is_included: Mask, included_values: Floats) -> str:
        """Word the set of bins `is_included`, which is a row of `list_bin_sets`."""
        label, bins = self.variable.label, np.flatnonzero(is_included)
        if bins[0] == MISSING_BIN:
            return f"{label} is missing"
        if len(bins) == MISSING_BIN and not is_included[MISSING_BIN]:
            return f"{label} is not missing"
        names = [self.variable.format_value(level) for level in self.levels]
        if self.variable.categories is None:
            if included_values.min() == included_values.max():
                return f"{label} is {self.variable.format_value(included_values[0])}"
            return f"{label} is {self._describe_range(bins[0], bins[-1], names)}"
        if is_included[OTHER_BIN]:
            return f"{label} is not '{names[is_included.argmin()]}'"
        return f"{label} is " + " or ".join(f"'{names[index]}'" for index in bins)

    def _describe_range(self, first: int, last: int, names: list[str]) -> str:
        above, at_most = "above", "at most"
        if self.variable.kind == "date":
            above, at_most = "after", "no later than"
        if first == 0:
            return f"{at_most} {names[last]}"
        if last >= len(names):
            return f"{above} {names[first - 1]}"
        return f"{above} {names[first - 1]} and {at_most} {names[last]}"


@cache
def list_bin_sets(is_category: bool, level_count: int) -> tuple[Mask, Ints]:
    """Return the candidate conditions (conditions, BIN_COUNT), and the values that each names."""
    bins = np.arange(BIN_COUNT)
    is_missing = bins == MISSING_BIN
    simple, compound = [is_missing, ~is_missing], []
    pairs = combinations(range(level_count), 2)
    if is_category:
        simple += [bins == level for level in range(level_count)]
        compound += [(bins == first) | (bins == second) for first, second in pairs]
        # With two levels, the other level's name is clearer than a negation.
        simple += [bins != level for level in range(level_count) if level_count > 2]
    else:
        simple += [bins <= level for level in range(level_count)]
        simple += [(bins > level) & ~is_missing for level in range(level_count)]
        compound += [(bins > low) & (bins <= high) for low, high in pairs]
    return np.array(simple + compound), np.repeat([1, 2], [len(simple), len(compound)])


def _round_edges(edges: Floats) -> Floats:
    """Round each edge to the leading digit of the distance to its nearest neighbour."""
    if len(edges) < 2:
        return edges
    gaps = np.diff(edges, prepend=-np.inf, append=np.inf)
    decimals = -np.floor(np.log10(np.minimum(gaps[:-1], gaps[1:]))).astype(int)
    rounded = map(round, edges.tolist(), decimals.tolist(), strict=True)
    return np.unique(np.fromiter(rounded, float))
