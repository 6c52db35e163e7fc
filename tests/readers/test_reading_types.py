"""Column type inference."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

from heldout_core.errors import InvalidInput
from heldout_core.readers.files import read_file
from heldout_core.readers.options import ReadOptions
from tests.readers.new_columns import read_new_column

MEASUREMENTS = [f"{index * 1.37:.2f}" for index in range(300)]


def read_cells(cells, other="1", **options):
    text = io.StringIO()
    csv.writer(text).writerows([("x", "other"), *((cell, other) for cell in cells)])
    return read_file(text.getvalue().encode(), ReadOptions(**options))


def infer_column(cells, **options):
    table, _ = read_cells(cells, **options)
    return table.types["x"], [None if pd.isna(cell) else cell for cell in table.frame["x"]]


@pytest.mark.parametrize(
    ("cells", "expected_numbers"),
    [
        (["1e-5", "+2", "1000000000.5"], [1e-5, 2, 1000000000.5]),
        (["\u22121.5", "(2.5)", "3.5-", "\uff14"], [-1.5, -2.5, -3.5, 4]),
        (["5%", "7.5 %"], [5, 7.5]),
        (["1,234", "12,34,567", "1'000"], [1234, 1234567, 1000]),
        (["1.234.567", "1.234"], [1234567, 1234]),
        (["1", "NA", "None", "?", "-", "#N/A", "nan"], [1, *[None] * 6]),
        (["2019", "2020"], [2019, 2020]),
        (["NA", ""], [None, None]),
    ],
)
def test_reads_numbers(cells, expected_numbers):
    assert infer_column(cells) == ("number", expected_numbers)


def test_a_column_with_decimal_points_keeps_them_beside_decimal_commas():
    table, _ = read_file(b"a;b;c;d\n1,5;2,5;1.5;1.000\n2,5;3,5;1.234;2.500\n")
    assert table.frame.to_numpy().tolist() == [[1.5, 2.5, 1.5, 1000], [2.5, 3.5, 1.234, 2500]]


@pytest.mark.parametrize(
    "invalid_cells", [["oops"], ["12kg"], ["<LOD"] * 200, ["1,5"], ["$1", "€2"] * 100]
)
def test_measurements_never_become_categories(invalid_cells):
    with pytest.raises(
        InvalidInput, match=f"data row 301 has '\\W?{invalid_cells[0][1:]}|{invalid_cells[0]}'"
    ):
        read_cells(MEASUREMENTS + invalid_cells)
    assert infer_column(MEASUREMENTS + invalid_cells, missing=invalid_cells) == (
        "number",
        [*map(float, MEASUREMENTS), *[None] * len(invalid_cells)],
    )


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "3+", "1"],
        ["1234567890123456789", "1234567890123456788"],
        [f"{index:05}" for index in range(101)],
        ["1.2.3", "1.10.12", "2.0.1"],
        [f"1.{index}.2" for index in range(200)],
        ["10-14", "15-19", "5-9"],
        ["2010-11", "2011-12"],
        ["1:10", "1:20", "1:80", "1:160"],
        ["01", "02", "10"],
        ["a", "A", "Aa", "AA", "aa"],
        ["NA", "None", "x"],
        ["May", "June"],
        [f"I would {word} agree with that" for word in ("not", "just", "so", "never", "all")] * 9,
    ],
)
def test_keeps_categories_as_written(cells):
    assert infer_column(cells) == ("category", cells)


def test_format_cells_preserves_spellings():
    table, _ = read_cells(["1.0", "07", "1", "1.0", "2.50"])
    assert table.format_cells("x", [1, 2.5, 7]) == ["1.0", "2.50", "07"]
    assert "x" not in read_cells(MEASUREMENTS)[0].spellings


def test_detects_booleans_and_merges_spellings():
    assert infer_column(["Yes", "No", "no", "No", ""]) == (
        "boolean",
        ["Yes", "No", "No", "No", None],
    )
    assert infer_column(["TRUE", "FALSE"]) == ("boolean", ["TRUE", "FALSE"])
    cells = ["male", "Male", "Male ", "female"]
    assert infer_column(cells) == ("category", ["Male", "Male", "Male", "female"])
    assert "'male' into 'Male'" in read_cells(cells)[1].notes[0]
    assert infer_column(cells, types={"x": "category"})[1] == ["male", "Male", "Male", "female"]
    assert infer_column(["a b c", "a b c", "a\u00a0b c"])[1] == ["a b c"] * 3
    assert infer_column(["e\u0301te\u0301", "été"])[1] == ["été", "été"]


def test_detects_free_text():
    remarks = [f"Nest {index} was never seen again." for index in range(6)]
    assert infer_column(remarks + ["NA"] * 50, other="NA")[0] == "text"
    assert infer_column([f"这家餐厅的服务态度非常好{index}" for index in range(6)])[0] == "text"


@pytest.mark.parametrize(
    ("cells", "marker", "expected_missing_count"),
    [
        (["MALE", "FEMALE"] * 20 + ["NA"], "NA", 1),
        (["MALE", "FEMALE"] * 20 + ["NA"], "", 0),
        (["MALE", "FEMALE"] * 20 + ["None"], "None", 0),
        (["EMEA", "APAC", "NA"] * 20, "NA", 0),
        (["US", "DE"] * 20 + ["NA"], "NA", 0),
        (["US", "DE", "?", ""], "", 2),
        ([f"Nest {index} was never seen again." for index in range(6)] + ["NA"] * 50, "NA", 50),
    ],
)
def test_na_in_a_string_column_is_missing_only_if_rare_and_used_by_numbers(
    cells, marker, expected_missing_count
):
    rows = "".join(f"{cell},{index or marker}\n" for index, cell in enumerate(cells))
    assert read_file(f"x,n\n{rows}".encode())[0].frame["x"].isna().sum() == expected_missing_count


@pytest.mark.parametrize(
    ("cell", "expected_time"),
    [
        *(
            (cell, "2024-01-25")
            for cell in (
                *("2024-01-25", "2024/1/25", "25.01.2024", "25.01.24", "25/01/2024", "1/25/24"),
                *("25 Jan 2024", "25-JAN-24", "Thursday, January 25th, 2024", "2024年1月25日"),
            )
        ),
        ("05.01.2024", "2024-01-05"),
        ("2024-03", "2024-03-01"),
        ("1/25/2024 12:05 AM", "2024-01-25 00:05"),
        ("1/25/2024 1:05:09 PM", "2024-01-25 13:05:09"),
        ("2024-01-25T10:00:00.25Z", "2024-01-25 10:00:00.25"),
        ("2024-01-25 01:00:00+05:30", "2024-01-24 19:30"),
        ("Thu, 25 Jan 2024 10:00:00 -0030", "2024-01-25 10:30"),
    ],
)
def test_reads_dates(cell, expected_time):
    assert infer_column([cell, "NA"]) == ("date", [pd.Timestamp(expected_time), None])
    assert read_cells([cell])[0].frame["x"].dtype == "datetime64[us]"


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        (["01/01/2024", "01/02/2024"], "row 2 has '01/02/2024'.*`date_order`"),
        (["2024-01-05", "2024-01-06", "2024-02-30"], "holds dates, but data row 3"),
        (["2024-01-05", "2024-01-06", "soon"], "holds dates, but data row 3 has 'soon'"),
        (["31/01/2024", "01/31/2024"], "holds dates, but data row 2"),
    ],
)
def test_rejects_ambiguous_or_invalid_dates(cells, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        read_cells(cells)


@pytest.mark.parametrize(
    ("cells", "column_type", "expected_values"),
    [
        ([1, "2.5", None, "NA", 1.234], "number", [1, 2.5, np.nan, np.nan, 1.234]),
        (["2,5", 1.234], "number", [2.5, 1.234]),
        ([1.0, 2.5, 7, "1.0", True, None], "category", ["1", "2.5", "7", "1.0", "true", None]),
        (pd.Series([1.0, np.nan]), "category", ["1", None]),
        (pd.Series(["07", None]), "number", [7, np.nan]),
        (pd.Series(pd.to_datetime(["2024-01-05"])), "category", ["2024-01-05"]),
        (["2024-01-05", None], "date", ["2024-01-05", None]),
        ([None], "date", [None]),
        ([None], "category", [None]),
        ([], "number", []),
    ],
)
def test_new_column_converts_values_to_the_given_type(cells, column_type, expected_values):
    dtype = {"number": "float64", "date": "datetime64[us]", "category": "str"}[column_type]
    expected = pd.Series(expected_values, dtype=dtype, name="x")
    pd.testing.assert_series_equal(
        pd.Series(read_new_column(cells, column_type), name="x"), expected
    )


@pytest.mark.parametrize("invalid_cells", ["big", "1e999", True, [1]])
def test_wrong_type_error_names_the_column_and_row(invalid_cells):
    with pytest.raises(InvalidInput, match="'x' holds numbers, but data row 2"):
        read_new_column([1.5, invalid_cells], "number")
