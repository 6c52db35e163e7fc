"""A simulated split of the unsealed rows, either correct or with one leakage mistake."""

from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import ConfigDict

from heldout_core.arrays import Ints
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.sampling import RowSplitter
from heldout_core.schema import StoredModel

Mistake = Literal["standardizing", "selection", "copies_or_groups", "time"]


class SimulatedSplit(StoredModel):
    model_config = ConfigDict(frozen=True)

    rows: int
    """The number of training and validation rows in the simulated table."""
    keep: int | None = None
    """The number of terms to select."""
    mistake: Mistake | None = None

    def select_rows(self, rows: UnsealedRows, seed: int) -> Ints:
        if self.rows >= len(rows.labels):
            return np.arange(len(rows.labels))
        return rows.splitter.draw_subset(self.rows, seed)

    def get_fold(
        self, rows: UnsealedRows, fold_count: int, fold_index: int, seed: int
    ) -> tuple[Ints, Ints]:
        """Return the indices of the fold's training rows and scored rows."""
        table_indices = self.select_rows(rows, seed)
        splitter = rows.splitter.select_rows(table_indices)
        train, scored = splitter.get_fold(fold_count, fold_index, seed)
        if self.mistake in ("copies_or_groups", "time"):
            leaky_splitter = (
                replace(splitter, times=None)
                if self.mistake == "time"
                else replace(splitter, groups=None)
            )
            # Keep the training size of the correct split, so that the mistake is the only
            # difference.
            train_row_count = len(train)
            train, scored = leaky_splitter.get_fold(fold_count, fold_index, seed)
            subset_size = min(train_row_count, len(train))
            train = train[RowSplitter(splitter.strata[train]).draw_subset(subset_size, seed)]
        return table_indices[train], table_indices[scored]
