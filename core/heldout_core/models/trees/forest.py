"""Predicting from LightGBM's model text, several times as fast as LightGBM (docs/benchmarks.md).

A small tree is applied to a block of rows one split at a time, without branches, so that the loop
over rows vectorizes. That works because a split always comes after its parent.
"""

import re
from typing import NamedTuple, Self

import numpy as np

from heldout_core import parallel
from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.compiled import HAS_NUMBA, jit_compile
from heldout_core.errors import InvalidInput
from heldout_core.models.trees.booster import DAMAGED_MESSAGE

BLOCK_ROW_COUNT = 256
# With more splits or fewer rows, following each row's own path is faster.
MAX_BLOCK_SPLIT_COUNT, MIN_BLOCK_ROW_COUNT = 128, 16
# The bits of LightGBM's `decision_type`.
IS_CATEGORICAL, DEFAULTS_LEFT, HAS_MISSING_VALUES = 1, 2, 8
# LightGBM reads a smaller magnitude as zero.
ZERO_THRESHOLD = float(np.float32(1e-35))


class Forest(NamedTuple):
    """All trees' nodes, concatenated. In a tree with s splits, nodes s to 2s are the leaves."""

    split_starts: Ints  # (trees + 1,)
    features: Ints  # (splits,)
    thresholds: Floats  # (splits,)
    sends_missing_left: Mask  # (splits,)
    children: Ints  # (splits, 2): the left and the right node, counted within the tree
    bitset_bounds: Ints  # (splits, 2): a range of `bitsets`, which is empty in a numeric split
    bitsets: Ints  # words of 32 bits, in which the categories that go left are set
    leaf_values: Floats  # (splits + trees,)

    @classmethod
    def parse(cls, model_text: str) -> Self:
        try:
            return cls(*_parse_arrays(model_text))
        except (ValueError, IndexError, OverflowError):
            raise InvalidInput(DAMAGED_MESSAGE) from None

    def predict(self, features: Floats, output_count: int) -> Floats:
        """Return the sums of leaf values (outputs, rows). Tree t adds to output t % outputs."""
        if self.features.max(initial=0) >= features.shape[1]:
            raise InvalidInput(DAMAGED_MESSAGE)
        features = np.ascontiguousarray(features, dtype=np.float64)

        def predict_slice(rows: slice) -> Floats:
            return _sum_leaf_values(self, features[rows], output_count)

        work = len(features) * len(self.features) // 10
        return np.hstack(parallel.map_slices(predict_slice, len(features), work))


class LightGbmForest:
    """Predicts as `Forest` does, in the light install, where no loop is compiled."""

    def __init__(self, model_text: str) -> None:
        import lightgbm

        try:
            self._booster = lightgbm.Booster(model_str=model_text)
        except lightgbm.basic.LightGBMError:
            raise InvalidInput(DAMAGED_MESSAGE) from None

    def predict(self, features: Floats, output_count: int) -> Floats:
        features = np.asarray(features, dtype=np.float64)
        sums = self._booster.predict(features, raw_score=True, predict_disable_shape_check=True)
        return np.asarray(sums).reshape(-1, output_count).T


def load_forest(model_text: str) -> Forest | LightGbmForest:
    # Parsed in either case, since LightGBM does not check the indices.
    forest = Forest.parse(model_text)
    return forest if HAS_NUMBA else LightGbmForest(model_text)


def _parse_arrays(model_text: str) -> tuple[Ints, Ints, Floats, Mask, Ints, Ints, Ints, Floats]:
    """Raise ValueError unless all indices are in range, which the compiled loops do not check."""

    def read_field(name: str, dtype: type = np.int64) -> Ints:
        lines = re.findall(rf"\n{name}=(.*)", model_text)
        return np.array(" ".join(lines).split(), dtype=dtype)

    split_counts = read_field("num_leaves") - 1
    split_starts = np.append(0, split_counts.cumsum())
    tree_of_split = np.repeat(np.arange(len(split_counts)), split_counts)
    features = read_field("split_feature")
    decision_types = read_field("decision_type")
    thresholds = np.asarray(read_field("threshold", float), dtype=float)
    leaf_values = np.asarray(read_field("leaf_value", float), dtype=float)
    children = np.column_stack([read_field("left_child"), read_field("right_child")])
    lengths = {len(features), len(decision_types), len(thresholds), len(children)}
    if lengths | {len(leaf_values) - len(split_counts)} != {len(tree_of_split)}:
        raise ValueError
    # LightGBM writes leaf k as ~k.
    tree_sizes = split_counts[tree_of_split, None]
    children = np.where(children < 0, tree_sizes + ~children, children)
    node_indices = np.arange(len(features)) - split_starts[tree_of_split]
    if ((children <= node_indices[:, None]) | (children > 2 * tree_sizes)).any():
        raise ValueError

    # A tree's categorical splits own its bitsets in order, and its boundaries restart at 0.
    word_counts = np.diff(read_field("cat_boundaries"))
    bitset_ends = word_counts[word_counts > 0].cumsum()
    bitsets = read_field("cat_threshold")
    is_categorical = decision_types & IS_CATEGORICAL > 0
    bitset_bounds = np.zeros((len(features), 2), dtype=np.int64)
    bitset_bounds[is_categorical] = np.column_stack([np.append(0, bitset_ends)[:-1], bitset_ends])
    if bitset_bounds.max(initial=0) != len(bitsets) or (features < 0).any():
        raise ValueError

    # Where training had no missing value, LightGBM reads one as zero.
    sends_missing_left = np.where(
        decision_types & HAS_MISSING_VALUES, decision_types & DEFAULTS_LEFT > 0, thresholds >= 0
    )
    return (
        split_starts,
        features,
        thresholds,
        sends_missing_left,
        children,
        bitset_bounds,
        bitsets,
        leaf_values,
    )


@jit_compile
def _sum_leaf_values(forest: Forest, features: Floats, output_count: int) -> Floats:
    sums = np.zeros((output_count, len(features)))
    columns = np.empty((features.shape[1], min(BLOCK_ROW_COUNT, len(features))))
    all_nodes = np.empty(BLOCK_ROW_COUNT, dtype=np.int64)
    for start in range(0, len(features), BLOCK_ROW_COUNT):
        row_count = min(BLOCK_ROW_COUNT, len(features) - start)
        nodes = all_nodes[:row_count]
        for row in range(row_count):
            for column in range(features.shape[1]):
                value = features[start + row, column]
                columns[column, row] = 0.0 if abs(value) <= ZERO_THRESHOLD else value
        for tree in range(len(forest.split_starts) - 1):
            first_split = forest.split_starts[tree]
            split_count = forest.split_starts[tree + 1] - first_split
            if split_count <= MAX_BLOCK_SPLIT_COUNT and row_count >= MIN_BLOCK_ROW_COUNT:
                _apply_splits(forest, first_split, split_count, columns, nodes)
            else:
                _follow_paths(forest, first_split, split_count, columns, nodes)
            leaf_offset = first_split + tree - split_count
            outputs = sums[tree % output_count]
            for row in range(row_count):
                outputs[start + row] += forest.leaf_values[leaf_offset + nodes[row]]
    return sums


@jit_compile
def _apply_splits(
    forest: Forest, first_split: int, split_count: int, columns: Floats, nodes: Ints
) -> None:
    nodes[:] = 0
    for node in range(split_count):
        split = first_split + node
        feature, threshold = forest.features[split], forest.thresholds[split]
        left, right = forest.children[split, 0], forest.children[split, 1]
        bitset_start = forest.bitset_bounds[split, 0]
        bitset_end = forest.bitset_bounds[split, 1]
        if bitset_end > bitset_start + 2:
            for row in range(len(nodes)):
                if nodes[row] == node:
                    value = columns[feature, row]
                    is_left = _is_in_bitset(value, forest.bitsets, bitset_start, bitset_end)
                    nodes[row] = left if is_left else right
        elif bitset_end > bitset_start:
            # Up to 64 categories fit into one register.
            bitset = forest.bitsets[bitset_start]
            if bitset_end == bitset_start + 2:
                bitset |= forest.bitsets[bitset_start + 1] << 32
            for row in range(len(nodes)):
                value = columns[feature, row]
                is_in_range = (value >= 0) & (value < 64)
                code = np.int32(value if is_in_range else 0.0)
                child = left if is_in_range & (bitset >> code & 1 == 1) else right
                nodes[row] = child if nodes[row] == node else nodes[row]
        elif forest.sends_missing_left[split]:
            for row in range(len(nodes)):
                child = right if columns[feature, row] > threshold else left
                nodes[row] = child if nodes[row] == node else nodes[row]
        else:
            for row in range(len(nodes)):
                child = left if columns[feature, row] <= threshold else right
                nodes[row] = child if nodes[row] == node else nodes[row]


@jit_compile
def _follow_paths(
    forest: Forest, first_split: int, split_count: int, columns: Floats, nodes: Ints
) -> None:
    for row in range(len(nodes)):
        node = 0
        while node < split_count:
            split = first_split + node
            value = columns[forest.features[split], row]
            bitset_start = forest.bitset_bounds[split, 0]
            bitset_end = forest.bitset_bounds[split, 1]
            if bitset_end > bitset_start:
                is_left = _is_in_bitset(value, forest.bitsets, bitset_start, bitset_end)
            elif np.isnan(value):
                is_left = forest.sends_missing_left[split]
            else:
                is_left = value <= forest.thresholds[split]
            node = forest.children[split, 0 if is_left else 1]
        nodes[row] = node


@jit_compile
def _is_in_bitset(value: float, bitsets: Ints, start: int, end: int) -> bool:
    if not 0 <= value < 32 * (end - start):
        return False
    code = int(value)
    return bool(bitsets[start + (code >> 5)] >> (code & 31) & 1)
