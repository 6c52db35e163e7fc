"""Equivalence between row ids, for rows that were identified separately and are the same."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from heldout_core.data.hashing import Hashes


def pair_row_ids(first: Hashes, second: Hashes) -> Hashes:
    """Return the id pairs (2, k) at the indices where `first` and `second` differ."""
    return np.stack([first, second])[:, first != second]


class RowAliases:
    """The transitive closure of pairs of row ids. Each array in `pairs` has the shape (2, k)."""

    def __init__(self, pairs: Sequence[Hashes] = ()) -> None:
        edges = np.concatenate([np.empty((2, 0), dtype=np.uint64), *pairs], axis=1)
        nodes, row_ids = pd.factorize(edges.ravel())
        self._index = pd.Index(row_ids)
        self._canonical_ids = row_ids
        if len(row_ids):
            shape = len(row_ids), len(row_ids)
            graph = coo_array((np.ones(edges.shape[1]), tuple(nodes.reshape(2, -1))), shape)
            components = connected_components(graph, directed=False)[1]
            self._canonical_ids = row_ids[np.unique(components, return_index=True)[1]][components]

    def canonicalize(self, row_ids: Hashes) -> Hashes:
        """Return ids that are equal exactly where the rows are equivalent."""
        if not len(self._index):
            return row_ids
        indices = self._index.get_indexer(pd.Index(row_ids))
        return np.where(indices >= 0, self._canonical_ids[indices], row_ids)
