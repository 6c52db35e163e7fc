"""Requests for an external model's outputs on rows that it did not predict when it was fitted.

A study asks for them while it summarizes. If some are missing, its task ends, the user's process
supplies them, and the study is summarized again. So a study must repeat its requests exactly.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from heldout_core.arrays import Arrays, Ints, Values, encode_json_array
from heldout_core.fitting.fit import Fit


@dataclass(frozen=True)
class PredictionRequest:
    fit: Fit
    arrays: Arrays

    @classmethod
    def for_values(cls, fit: Fit, values: Values) -> Self:
        """Requires `values` (rows, features) of a table that has only numbers."""
        return cls(fit, {"values": values})

    @classmethod
    def for_edited_rows(
        cls, fit: Fit, indices: Ints, donors: Ints, edits: Ints, column_lists: list[list[str]]
    ) -> Self:
        """Row `indices[i]` takes the columns `column_lists[edits[i]]` from row `donors[i]`."""
        arrays: Arrays = {"indices": indices, "donors": donors, "edits": edits}
        return cls(fit, arrays | {"column_lists": encode_json_array(column_lists)})

    @cached_property
    def id(self) -> str:
        digest = hashlib.sha256(self.fit.key.encode())
        for array in self.arrays.values():
            digest.update(array.tobytes())
        return digest.hexdigest()[:32]


class PredictionsRequired(Exception):
    def __init__(self, requests: Sequence[PredictionRequest]) -> None:
        super().__init__(f"{len(requests)} requests have no outputs yet.")
        self.requests = {request.id: request for request in requests}
