"""Reading JSON Lines, or one JSON array of objects."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.readers.columns import Column, check_size, make_column_name
from heldout_core.readers.options import ReadContext

JSON_START = re.compile(rb"""(\s|(//|#|```).*+)*+(\[\s*+)?(\{\s*+("|\}|$)|\[|\]\s*$)""")
_BETWEEN_VALUES = re.compile(r"([\s,]|(//|#|```).*)*+")
MAX_CELLS_PER_VALUE = 100


def read_json_lines(content: bytes, context: ReadContext) -> list[Column]:
    _check_counts(content)
    # By key, the indices of the rows that have it, and its values. Gaps take no memory here.
    cells: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    row_count = 0
    try:
        for record in _iterate_records(content.decode()):
            if not isinstance(record, dict):
                raise ValueError("it is not a JSON object")
            for name, value in _flatten_record(record):
                indices, values = cells[name]
                if not indices:
                    check_size(0, len(cells))
                elif indices[-1] == row_count:
                    raise ValueError(f"the key '{name}' occurs twice")
                indices.append(row_count)
                values.append(value)
            row_count += 1
        names = [
            name.strip().encode().decode() or make_column_name(index)
            for index, name in enumerate(cells)
        ]
    except json.JSONDecodeError as error:
        reason = f"Line {error.lineno} is not valid JSON at character {error.colno}: {error.msg}"
        raise _build_json_error(reason) from None
    except (ValueError, RecursionError) as error:
        raise _build_json_error(f"Row {row_count + 1} cannot be read: {error}") from None
    is_nested = row_count == 1 and any(isinstance(value, list | dict) for value in record.values())
    if is_nested and context.expected_types is None:
        raise _build_json_error("The file is one nested JSON object")
    check_size(row_count, len(cells))
    value_count = sum(len(values) for _, values in cells.values())
    if row_count * len(cells) > max(limits.SPARSE_JSON_CELLS, value_count * MAX_CELLS_PER_VALUE):
        raise _build_json_error(
            f"The {row_count:,} rows have {len(cells):,} different keys, such as '{names[-1][:40]}'"
            f", and fill under 1 in {MAX_CELLS_PER_VALUE} cells. Keys must be column names"
        )
    columns = []
    for name, (indices, values) in zip(names, cells.values(), strict=True):
        if len(values) < row_count:
            values = list(map(dict(zip(indices, values, strict=True)).get, range(row_count)))
        columns.append(Column.from_values(name, values))
    return columns


def _build_json_error(reason: str) -> InvalidInput:
    suggestion = 'Write one object for each row, such as {"size": 1.5, "kind": "a"}.'
    return InvalidInput(f"{reason}. {suggestion}", "file")


def _check_counts(content: bytes) -> None:
    """Runs before parsing, since one byte of JSON can take a hundred bytes of memory."""
    object_count, value_count = content.count(b"{") + content.count(b"["), content.count(b",")
    if object_count > limits.ROWS or value_count > limits.TABLE_CELLS:
        raise InvalidInput(
            f"The file has {object_count:,} objects and lists with {value_count:,} values, and the "
            f"limits are {limits.ROWS:,} and {limits.TABLE_CELLS:,}. Upload a sample.",
            "file",
        )


def _iterate_records(text: str) -> Iterator[Any]:
    decoder, index = json.JSONDecoder(object_pairs_hook=_build_record), 0
    while (separator := _BETWEEN_VALUES.match(text, index)) and separator.end() < len(text):
        value, index = decoder.raw_decode(text, separator.end())
        yield from value if isinstance(value, list) else [value]


def _build_record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {name!r} occurs twice")
    return record


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
