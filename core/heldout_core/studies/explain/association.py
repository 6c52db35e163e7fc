"""Model-free associations: of each column with a target, and between columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from scipy.special import entr
from scipy.stats import rankdata

from heldout_core.arrays import Floats, Ints
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.text_values import extract_numbers
from heldout_core.studies.explain.variables import Column

MAX_SAMPLE_CELLS = 2_000_000
MAX_SAMPLE_ROWS = 2_000
LEVEL_COUNT = 8
MIN_SIMILARITY = 0.9
MAX_DISCRETE_LEVELS = 32
# With fewer rows per level, unrelated columns would share information by chance.
MIN_ROWS_PER_LEVEL = 10
MAX_SIMILARITY_ROWS = 600


def rank_columns(
    columns: Sequence[Column], rows: UnsealedRows, indices: Ints, targets: Floats
) -> list[Column]:
    """Sort by the variance of `targets` (indices, outputs) between a column's levels.

    Text and images come first, since they have no levels. `indices` must be in random order.
    """
    features = rows.feature_schema.features
    sample = slice(min(MAX_SAMPLE_CELLS // len(features), MAX_SAMPLE_ROWS))
    numbers = extract_numbers(rows.values[indices[sample]])
    levels = _assign_levels(numbers, [feature.type == "category" for feature in features])
    centered = targets[sample] - targets[sample].mean(axis=0)
    centered /= np.abs(centered).max() or 1
    variance = np.square(centered).sum() / len(centered)
    scores = np.zeros(len(features))
    for level in range(LEVEL_COUNT + 1):
        is_member = (levels == level).astype(np.float32)
        counts = is_member.sum(axis=0)
        sums = is_member.T @ centered.astype(np.float32)
        # By chance alone, each level explains one row's variance.
        scores += np.square(sums).sum(axis=1) / counts.clip(1) - variance * (counts > 0)
    scores[rows.feature_schema.text_columns] = np.inf
    if rows.feature_schema.image_index is not None:
        scores[rows.feature_schema.image_index] = np.inf
    feature_scores = scores.tolist()
    return sorted(
        columns, key=lambda column: -max(feature_scores[index] for index in column.feature_indices)
    )


def _assign_levels(numbers: Floats, is_category: list[bool]) -> Ints:
    """Cut numbers at their quartiles and midrange, and hash categories. LEVEL_COUNT is missing."""
    is_missing = np.isnan(numbers)
    ordered = np.sort(numbers, axis=0)
    last_indices = (~is_missing).sum(axis=0).clip(1) - 1
    low, *quartiles, high = (
        np.take_along_axis(ordered, (last_indices * quarter // 4)[None], axis=0)
        for quarter in range(5)
    )
    levels = np.zeros(numbers.shape, dtype=np.int8)
    for edge in *quartiles, low / 2 + high / 2:
        levels += numbers > edge
    levels[:, is_category] = numbers[:, is_category] % LEVEL_COUNT
    levels[is_missing] = LEVEL_COUNT
    return levels


def group_similar_columns(
    columns: Sequence[Column], rows: UnsealedRows, indices: Ints
) -> list[list[Column]]:
    """Cluster columns whose mean similarity is at least MIN_SIMILARITY, keeping their order.

    Similarity is the larger of the absolute Spearman correlation, for ordered values, and the root
    of the normalized mutual information, for discrete ones. `indices` must be in random order.
    """
    if len(columns) < 2:
        return [list(columns)]
    indices = indices[:MAX_SIMILARITY_ROWS]
    ordered_values, discrete_codes = {}, {}
    level_limit = min(MAX_DISCRETE_LEVELS, len(indices) // MIN_ROWS_PER_LEVEL)
    for index, column in enumerate(columns):
        if not column.variables or (variable := column.variables[0]).kind == "length":
            continue
        values = variable.decode(rows.values, indices)
        if variable.categories is None:
            ordered_values[index] = values
        codes, levels = pd.factorize(values, use_na_sentinel=False)
        if len(levels) <= level_limit or (variable.categories is not None and level_limit > 1):
            frequency_ranks = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
            discrete_codes[index] = frequency_ranks[codes].clip(max=level_limit - 1)
    similarities = np.zeros((len(columns), len(columns)))
    if ordered_values:
        block = np.ix_([*ordered_values], [*ordered_values])
        similarities[block] = _correlate_ranks(np.array([*ordered_values.values()]))
    if discrete_codes:
        block = np.ix_([*discrete_codes], [*discrete_codes])
        information = _compute_shared_information(np.array([*discrete_codes.values()]))
        similarities[block] = np.maximum(similarities[block], np.sqrt(information))
    tree = linkage(squareform(1 - similarities.clip(0, 1), checks=False), "average")
    groups: dict[int, list[Column]] = {}
    for column, cluster in zip(
        columns, fcluster(tree, 1 - MIN_SIMILARITY, "distance"), strict=True
    ):
        groups.setdefault(cluster, []).append(column)
    return list(groups.values())


def _correlate_ranks(values: Floats) -> Floats:
    """Return the absolute Spearman correlations of `values` (columns, rows). NaN ranks last."""
    ranks = rankdata(np.where(np.isnan(values), np.inf, values), axis=1)
    ranks -= ranks.mean(axis=1, keepdims=True)
    ranks /= np.linalg.norm(ranks, axis=1, keepdims=True).clip(1e-12)
    return np.asarray(np.abs(ranks @ ranks.T))


def _compute_shared_information(codes: Ints) -> Floats:
    """Return mutual information over the larger entropy, by pair of `codes` (columns, rows)."""
    row_count, level_counts = codes.shape[1], codes.max(axis=1) + 1
    offsets = level_counts.cumsum() - level_counts
    indicators = np.zeros((level_counts.sum(), row_count), dtype=np.float32)
    indicators[codes + offsets[:, None], np.arange(row_count)] = 1
    entropy_by_count = entr(np.arange(row_count + 1) / row_count)
    terms = entropy_by_count[(indicators @ indicators.T).astype(np.intp)]
    joint_entropies = np.add.reduceat(np.add.reduceat(terms, offsets, axis=0), offsets, axis=1)
    entropies = joint_entropies.diagonal()
    information = (np.add.outer(entropies, entropies) - joint_entropies).clip(0)
    return np.asarray(information / np.maximum.outer(entropies, entropies).clip(1e-12))
