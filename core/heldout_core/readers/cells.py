"""The cells of a string column, dictionary-encoded so that each distinct value is parsed once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.errors import InvalidInput
from heldout_core.readers.column_format import DEFAULT_FORMAT, ColumnFormat
from heldout_core.readers.options import ReadContext
from heldout_core.readers.table import ColumnType

# Missing among numbers and dates. Among strings, "NA" or "None" may be a real category.
DEFAULT_MISSING_MARKERS = ["", "?", "-", ".", "na", "n/a", "#n/a", "nan", "nat", "none", "null"]
# A spreadsheet's error values in English and in common translations, and LibreOffice's codes.
ERROR_CELL = (
    r"^(#(DIV/0|REF|VALUE|NUM|NULL|SPILL|CALC|FIELD|ERROR|WERT|BEZUG|ZAHL|VALEUR|NOMBRE|¡[A-Z/0]+)!"
    r"|#(NAME|NOM|¿NOMBRE)\?|#N/[AD]|#NV|#GETTING_DATA|Err:5\d\d)$"
)
SAMPLE_SIZE = 2000
CARDINALITY_SAMPLE_SIZE = 500
MAX_UNKNOWN_MARKERS = 3


@dataclass(frozen=True)
class ParsedColumn:
    """One column of a `Table`, whose fields describe those here."""

    values: Any
    type: ColumnType
    format: ColumnFormat = DEFAULT_FORMAT
    source_cells: pa.Array | None = None
    identity_cells: Any = None
    spellings: list[str] | None = None
    has_exact_spellings: bool = False
    utc_offsets: Floats | None = None
    is_code: bool = False
    is_text_in_format_1: bool = False

    def get_utc_offsets(self) -> Floats:
        return np.full(len(self.values), np.nan) if self.utc_offsets is None else self.utc_offsets


@dataclass(frozen=True)
class Cells:
    name: str
    values: pa.Array
    """Never null. With `codes`, each distinct cell once, in the order of the file."""
    codes: Ints | None
    """Each row's index in `values`. None if `values` has one entry for each row."""
    context: ReadContext
    row_numbers: Ints | None = None
    """Each row's number in the file, if empty rows were dropped."""

    @classmethod
    def from_array(
        cls,
        name: str,
        text: pa.ChunkedArray,
        context: ReadContext,
        row_numbers: Ints | None,
        *,
        is_dictionary: bool = False,
    ) -> Self:
        """`text` has strings or a dictionary of them. `is_dictionary` requires `codes`."""
        sample = text[:CARDINALITY_SAMPLE_SIZE].cast(pa.string()).fill_null("")
        if not is_dictionary and len(sample.unique()) > CARDINALITY_SAMPLE_SIZE // 2:
            rows = text.cast(pa.string()).fill_null("").combine_chunks()
            return cls(name, rows, None, context, row_numbers)
        rows, codes = text.combine_chunks(), slice(None)
        if pa.types.is_dictionary(rows.type):
            # A file's dictionary can have unused entries, and any order.
            used = rows.indices.dictionary_encode(null_encoding="encode")
            rows, codes = rows.dictionary.take(used.dictionary), used.indices.to_numpy()
        encoded = rows.cast(pa.string()).fill_null("").dictionary_encode()
        indices = encoded.indices.to_numpy()[codes]
        return cls(name, encoded.dictionary, indices, context, row_numbers)

    @cached_property
    def text(self) -> pa.Array:
        return pc.utf8_trim(pc.utf8_trim_whitespace(self.values), "\0\ufeff\u200b")

    @cached_property
    def counts(self) -> Ints:
        if self.codes is None:
            return np.ones(len(self.values), dtype=np.int64)
        return np.bincount(self.codes, minlength=len(self.values))

    def count_rows(self, mask: Mask) -> int:
        return int(self.counts[mask].sum())

    def expand_to_rows(self, per_value: NDArray[Any]) -> NDArray[Any]:
        return per_value if self.codes is None else per_value[self.codes]

    def select_source(self, mask: Mask) -> pa.Array | None:
        """Each row's text, or null if it is empty or outside `mask`. None if all are null."""
        if (
            not mask.any()
            or not (mask := mask & (pc.binary_length(self.values).to_numpy() > 0)).any()
        ):
            return None
        text = pc.if_else(mask, self.values, None)
        return text if self.codes is None else text.take(self.codes)

    @cached_property
    def is_present(self) -> Mask:
        """For numbers, dates and durations: the `values` other than markers and error cells."""
        return ~self.match_markers() & ~self.is_error

    @cached_property
    def present_text(self) -> pa.Array:
        return self.text.filter(self.is_present)

    @cached_property
    def is_error(self) -> Mask:
        """A mask of the `values` that are error cells, such as #DIV/0!."""
        is_error: Mask = np.logical_or(
            pc.starts_with(self.text, "#"), pc.starts_with(self.text, "Err:")
        )
        if is_error.any():
            is_error[is_error] = matches_pattern(self.text.filter(is_error), ERROR_CELL)
        return is_error

    @cached_property
    def is_unlisted_error(self) -> Mask:
        """The error cells that are not also markers, as #N/A is."""
        return self.is_error & ~self.match_markers() if self.is_error.any() else self.is_error

    def report_errors(self, is_error: Mask) -> None:
        if is_error.any():
            self.context.add_warning(
                f"In column '{self.name}', {self.count_rows(is_error):,} error cell(s) are read "
                f"as missing: {self.describe_first_cell(is_error)}."
            )

    def match_markers(self, default_markers: list[str] = DEFAULT_MISSING_MARKERS) -> Mask:
        """A mask of the `values` that are missing-value markers."""
        if (listed := self.context.options.missing) is None:
            return is_among(pc.ascii_lower(self.text), default_markers)
        return is_among(self.text, ["", *(marker.strip() for marker in listed)])

    def get_distinct(self, mask: Mask) -> list[str]:
        return list(self.text.filter(mask).unique().to_pylist()) if mask.any() else []

    def get_markers(self, is_missing: Mask) -> list[str]:
        return [marker for marker in self.get_distinct(is_missing) if marker]

    def are_isolated_values(self, is_invalid: Mask, is_valid: Mask) -> bool:
        """Whether the invalid values are few enough to be typos or unknown missing markers."""
        invalid_count, valid_count = self.count_rows(is_invalid), self.count_rows(is_valid)
        if invalid_count <= max(valid_count // 10, min(2, valid_count - 1)):
            return True
        return (
            len(self.get_distinct(is_invalid)) <= MAX_UNKNOWN_MARKERS
            and len(self.get_distinct(is_valid)) > 30
        )

    def describe_first_cell(self, mask: Mask) -> str:
        index = int(self.expand_to_rows(mask).argmax())
        row_number = index + 1 if self.row_numbers is None else self.row_numbers[index]
        return f"data row {row_number} has '{self.text[int(mask.argmax())].as_py()[:40]}'"

    def build_error(self, is_invalid: Mask, content_type: str) -> InvalidInput:
        suggestion = "Correct that cell, or list its value under `missing`"
        if self.context.expected_types is None:
            suggestion += ", or give the column another type under `types`"
        location = self.describe_first_cell(is_invalid)
        return InvalidInput(
            f"Column '{self.name}' holds {content_type}, but {location}. {suggestion}.", "file"
        )


def extract_components(
    text: pa.Array, patterns: Iterable[str], word_values: Mapping[str, Mapping[str, int]]
) -> defaultdict[str, Floats]:
    """By group name, the number that the first matching pattern captures in each cell, or NaN.

    Patterns match whole cells in lower case. `word_values` has the groups that capture words.
    """
    components: defaultdict[str, Floats] = defaultdict(lambda: np.full(len(text), np.nan))
    text, indices = pc.ascii_lower(text), np.arange(len(text))
    for pattern in patterns:
        matches = pc.extract_regex(text.take(indices), f"^{pattern}$")
        is_match = np.asarray(matches.is_valid(), dtype=bool)
        for name, captures in zip(
            matches.type.names, matches.filter(is_match).flatten(), strict=True
        ):
            if words := word_values.get(name):
                numbers = pa.array(words.values()).take(
                    pc.index_in(captures, pa.array(words.keys()))
                )
            else:
                numbers = pc.if_else(pc.equal(captures, ""), None, captures)
            components[name][indices[is_match]] = numbers.cast(pa.float64())
        indices = indices[~is_match]
    return components


def is_among(text: pa.Array, choices: list[str]) -> Mask:
    return np.asarray(pc.is_in(text, pa.array(choices, pa.string())), dtype=bool)


def matches_pattern(text: pa.Array, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(text, pattern), dtype=bool)
