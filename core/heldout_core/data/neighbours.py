"""Approximate nearest neighbours from a forest of random projection trees, in O(n log n)."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from heldout_core.arrays import Ints

type Points = NDArray[np.float32]

TREE_COUNT = 4
LEAF_SIZE = 512
# Up to this many points, comparing all pairs costs no more than the forest.
MAX_EXACT_POINTS = 2 * TREE_COUNT * LEAF_SIZE


def find_neighbours(points: Points, groups: Ints, count: int) -> tuple[Ints, Points]:
    """Return each point's `count` nearest points of other groups, and their squared distances.

    Both have the shape (points, count). Where there are too few, the distance is infinite.
    """
    indices = np.zeros((len(points), count), dtype=np.intp)
    distances = np.full(indices.shape, np.inf, dtype=np.float32)
    for leaf in _list_leaves(points):
        leaf_points = points[leaf] - points[leaf].mean(axis=0)
        norms = np.square(leaf_points).sum(axis=1)
        matrix = (-2 * leaf_points) @ leaf_points.T
        matrix += norms
        matrix[groups[leaf, None] == groups[leaf]] = np.inf
        rows = np.arange(len(leaf))
        leaf_indices = []
        leaf_distances = []
        for _ in range(count):
            nearest = matrix.argmin(axis=1)
            is_known = (indices[leaf] == leaf[nearest, None]) & np.isfinite(distances[leaf])
            leaf_indices.append(leaf[nearest])
            leaf_distances.append(
                np.where(is_known.any(axis=1), np.inf, matrix[rows, nearest] + norms)
            )
            matrix[rows, nearest] = np.inf
        all_distances = np.column_stack([distances[leaf], *leaf_distances])
        order = rows[:, None], all_distances.argsort(axis=1, kind="stable")[:, :count]
        indices[leaf] = np.column_stack([indices[leaf], *leaf_indices])[order]
        distances[leaf] = all_distances[order]
    return indices, distances


def _list_leaves(points: Points) -> Iterator[Ints]:
    if len(points) <= MAX_EXACT_POINTS:
        yield np.arange(len(points))
        return
    generator = np.random.default_rng(0)
    nodes = [np.arange(len(points))] * TREE_COUNT
    while nodes:
        if len(node := nodes.pop()) <= LEAF_SIZE:
            yield node
            continue
        # The line through two random points tends to follow the directions of large variance.
        start, end = points[generator.choice(node, 2, replace=False)]
        middle = len(node) // 2
        order = np.argpartition(points[node] @ (end - start), middle)
        nodes += [node[order[:middle]], node[order[middle:]]]
