"""Reading ARFF files, dense or sparse."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import arff
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from heldout_core.errors import InvalidInput
from heldout_core.readers.columns import TIMESTAMP, Column, check_size
from heldout_core.readers.delimited import split_cells
from heldout_core.readers.options import ReadContext
from heldout_core.readers.table import ColumnType, DateOrder

ARFF_START = re.compile(rb"(?:\s|%[^\r\n]*+)*+@relation\s", re.IGNORECASE)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(rf"(?i)@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)")
# Within a value, % is a percent sign.
_QUOTED_OR_COMMENT = re.compile(rf"({_QUOTED})|(?<![^\s,])%.*")
_VALUE = re.compile(rf"{_QUOTED}|[^\s,]+")
_DATE_ORDERS: dict[str, DateOrder] = {"dMy": "dmy", "Mdy": "mdy", "yMd": "ymd", "yM": "ymd"}
# From the fields of Java's date patterns to the directives of strptime.
_DATE_DIRECTIVES = {"yy": "y", "y": "Y", "MMMM": "B", "MMM": "b", "M": "m", "d": "d", "E": "a"}
_DATE_DIRECTIVES |= {"H": "H", "h": "I", "a": "p", "m": "M", "s": "S", "S": "f"}


@dataclass(frozen=True)
class _Attribute:
    name: str
    declared_type: ColumnType | None
    sparse_default: str = "0"
    """The value of a cell that a sparse row leaves out."""
    date_order: DateOrder | None = None
    date_pattern: str | None = None
    """A declared pattern that type inference would not recognize, such as `yyyy-dd-MM`."""


def read_arff(content: bytes, context: ReadContext) -> list[Column]:
    content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not (data_match := re.search(rb"(?im)^[ \t]*@data\b.*\n?", content)):
        raise _build_arff_error("it has no @data line")
    header_lines = content[: data_match.start()].decode().split("\n")
    attributes = [
        _parse_attribute(line.strip(), line_number)
        for line_number, line in enumerate(header_lines, 1)
        if not re.match(r"(?i)\s*(%|@relation|$)", line)
    ]
    if not attributes:
        raise _build_arff_error("it has no @attribute line")
    body = content[data_match.end() :]
    check_size(body.count(b"\n"), len(attributes))
    cells = []
    if not any(character in body for character in (b"'", b'"', b"{", b"%")):
        # Most such files are plain CSV, which Arrow reads many times as fast.
        with suppress(InvalidInput):
            cells = split_cells(body, 0, ",", len(attributes), context)
    cells = cells or _decode_rows(body.decode(), attributes, len(header_lines))
    columns = []
    for attribute, values in zip(attributes, cells, strict=True):
        values = pc.utf8_trim_whitespace(values)
        if pc.any(is_missing := pc.equal(values, "?")).as_py():
            context.record_missing_markers(["?"])
            values = pc.if_else(is_missing, "", values)
        column = Column(
            attribute.name,
            _parse_dates(values, attribute) if attribute.date_pattern else values,
            declared_type=attribute.declared_type,
            date_order=attribute.date_order,
            is_string=attribute.declared_type == "category",
            is_declared_string=attribute.declared_type is None,
        )
        columns.append(column)
    return columns


def _parse_attribute(line: str, line_number: int) -> _Attribute:
    """liac-arff's parser lacks dates, truncates 1.7 as an integer and fails on spaces."""
    if not (match := _ATTRIBUTE.match(line)):
        raise _build_arff_error(f"line {line_number} declares no attribute: '{line[:60]}'")
    name, type_text = _unquote(match[1]), match[2]
    if first_value := re.match(rf"{{\s*({_QUOTED}|[^,}}]*)", type_text):
        return _Attribute(name, "category", _unquote(first_value[1]))
    if re.match(r"(?i)(numeric|real|integer)\b", type_text):
        return _Attribute(name, "number")
    if re.match(r"(?i)string\b", type_text):
        return _Attribute(name, None, "")
    if not re.match(r"(?i)date\b", type_text):
        raise _build_arff_error(
            f"line {line_number} has the type '{type_text[:40]}'. "
            "Use numeric, string, date or {a, b}"
        )
    pattern = _unquote(_strip_comment(type_text[4:])).replace("Y", "y").replace("DD", "dd")
    fields = "".join(dict.fromkeys(re.findall("[yMd]", pattern)))
    has_adjacent_fields = re.search("dM|My|dy", pattern)
    if {"y", "M"} <= set(fields) and (fields not in _DATE_ORDERS or has_adjacent_fields):
        return _Attribute(name, "date", "", date_pattern=pattern)
    is_time_of_day = "y" not in fields and "mm" in pattern
    return _Attribute(name, None if is_time_of_day else "date", "", _DATE_ORDERS.get(fields))


def _parse_dates(values: pa.ChunkedArray, attribute: _Attribute) -> pa.ChunkedArray:
    def convert_field(field: re.Match[str]) -> str:
        directive = _DATE_DIRECTIVES.get(field[0]) or _DATE_DIRECTIVES.get(field[2])
        return f"%{directive}" if directive else field[0].strip("'")

    date_format = re.sub(r"'(.+?)'|([a-zA-Z])\2*", convert_field, attribute.date_pattern or "")
    try:
        dates = pd.to_datetime(values.to_pandas(), format=date_format)
        return pa.chunked_array([pa.array(dates, TIMESTAMP)])
    except (ValueError, re.error) as error:
        raise _build_arff_error(
            f"'{attribute.name}' has a date that is not in its declared format "
            f"'{attribute.date_pattern}' ({str(error).partition('. You')[0][:100]})"
        ) from None


def _strip_comment(line: str) -> str:
    return (_QUOTED_OR_COMMENT.sub(r"\1", line) if "%" in line else line).strip()


def _unquote(text: str) -> str:
    is_quoted = re.fullmatch(_QUOTED, text)
    return (re.sub(r"\\(.)", r"\1", text[1:-1]) if is_quoted else text).strip()


def _decode_rows(body: str, attributes: list[_Attribute], data_line: int) -> list[pa.ChunkedArray]:
    """liac-arff splits the rows, under a header that leaves every cell as text."""
    width, line_number, line = len(attributes), data_line, ""

    def iterate_lines() -> Iterator[str]:
        nonlocal line_number, line
        yield from ["@relation r", *(f"@attribute a{i} string" for i in range(width)), "@data"]
        for line_number, line in enumerate(body.split("\n"), data_line + 1):  # noqa: B007
            # Weka separates values by any run of commas and whitespace, and liac-arff by one comma.
            values = _VALUE.findall(row := _strip_comment(line))
            yield ",".join(values) if len(values) == width and row[0] != "{" else row

    is_sparse = re.match(r"(?:\s|%.*+)*+\{", body)
    return_type = arff.LOD_GEN if is_sparse else arff.DENSE_GEN
    try:
        rows = list(arff.load(iterate_lines(), return_type=return_type)["data"])
    except arff.ArffException, ValueError, IndexError:
        raise _build_arff_error(
            f"line {line_number} is not a row of {width} values: '{line[:80]}'. "
            "Correct it, and put quotes around values that contain spaces"
        ) from None
    columns = (
        [row.get(index, attribute.sparse_default) if is_sparse else row[index] for row in rows]
        for index, attribute in enumerate(attributes)
    )
    return [pa.chunked_array([column], pa.string()).fill_null("?") for column in columns]


def _build_arff_error(reason: str) -> InvalidInput:
    return InvalidInput(f"The file is not valid ARFF: {reason}.", "file")
