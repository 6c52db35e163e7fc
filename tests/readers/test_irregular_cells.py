"""Error cells, sentinels, serial dates, short years and label variants, and their row hashes."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

from heldout_core.data.identity import identify_table
from heldout_core.data.preparation import prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.errors import InvalidInput
from heldout_core.readers.files import read_file
from tests.readers.test_codes_and_durations import make_file, read_cells, summarize_identity

TEMPERATURES = np.random.default_rng(0).normal(15, 6, 60).round(1).tolist()
INCOMES = [*range(0, 120_000, 2_000)]
BIRTH_DATES = pd.date_range("1940-01-13", periods=60, freq="365D")


def read_named_cells(name, cells):
    table, reading = read_file(pd.DataFrame({name: cells, "y": 1}).to_csv(index=False).encode())
    return table.frame[name], " ".join(reading.notes)


@pytest.mark.parametrize("file_format", ["csv", "xlsx"])
@pytest.mark.parametrize(
    "cells",
    [TEMPERATURES, [1, 2, 3], ["red", "green"], ["2024-01-25", "2024-02-26"], ["10:30", "11:45"]],
)
def test_error_cells_are_missing(cells, file_format):
    clean_type, clean_values, _ = read_cells(cells, file_format)
    errors = ["#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#N/A"]
    column_type, values, notes = read_cells(cells + errors, file_format)
    assert (column_type, values) == (clean_type, clean_values + [None] * len(errors))
    assert f"error cell(s) are read as missing: data row {len(cells) + 1} has '#DIV/0!'" in notes


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_infinities_are_missing(file_format):
    column_type, values, notes = read_cells([1.5, np.inf, -np.inf], file_format)
    assert (column_type, values) == ("number", [1.5, None, None])
    assert "2 infinite" in notes


@pytest.mark.parametrize(
    ("cells", "sentinels"),
    [
        (TEMPERATURES, [-999]),
        (TEMPERATURES, [-9999, -999, 9999, 9999]),
        ([1, 2, 3, 4, 5] * 5, [-99]),
        (INCOMES, [-999, -999]),
    ],
)
def test_sentinels_are_missing(cells, sentinels):
    _, values, notes = read_cells(cells + sentinels)
    assert values == cells + [None] * len(sentinels)
    assert f"{sentinels[0]} is far from all other values" in notes
    assert read_cells(cells + sentinels, missing=[])[1] == cells + sentinels


@pytest.mark.parametrize(
    "cells",
    [
        [*range(-900, 900, 30), -999, -999],
        [*range(0, 41_000, 500), 99_999, 99_999],
        [*range(1, 60), 99, 99],
        [9, 19, 49, 999] * 10,
        [*TEMPERATURES, 999],
        [0, -999] * 20,
        [*range(9, 150, 10), 999] * 2,
        [*(cents / 100 for cents in range(99, 3000, 100)), 999, 999],
    ],
)
def test_ordinary_nines_are_not_sentinels(cells):
    assert read_cells(cells)[1] == cells


def test_rows_with_a_sentinel_target_are_in_no_partition():
    labels = [*TEMPERATURES, -999, -999]
    table, _ = read_file(pd.DataFrame({"x": np.sin(labels), "y": labels}).to_parquet())
    prepared = prepare_table(table, DataSpec(dataset="d", target="y"))
    assert sorted([*prepared.unsealed.labels, *prepared.sealed.labels]) == sorted(TEMPERATURES)
    assert "missing_target" in [finding.code for finding in prepared.findings]


def test_numbers_with_a_few_letters_are_codes():
    cells = [*map(str, range(410_000, 410_060)), "C410006", "C410019"]
    column_type, values, notes = read_cells(cells)
    assert (column_type, values) == ("category", cells)
    assert "codes" in notes
    for amount in "170cm", "USD 170", "ca 170":
        with pytest.raises(InvalidInput, match=f"data row 61 has '{amount}'"):
            read_cells([*map(str, range(140, 200)), amount])


@pytest.mark.parametrize("name", ["order date", "OrderDate", "Bestelldatum", "day", "created_at"])
def test_serial_numbers_in_a_date_column_are_dates(name):
    dates, notes = read_named_cells(name, [45300, 45303.5])
    assert dates.tolist() == [pd.Timestamp("2024-01-09"), pd.Timestamp("2024-01-12 12:00")]
    assert "serial dates" in notes


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("salary", 45300),
        ("sales to date", 45300),
        ("date", 2024),
        ("update", 45300),
        ("steps per day", 45300),
    ],
)
def test_other_numbers_are_not_serial_dates(name, number):
    assert read_named_cells(name, [number, number + 1])[0].tolist() == [number, number + 1]


@pytest.mark.parametrize("serial_count", [1, 30, 59])
def test_serial_numbers_beside_dates_are_dates(serial_count):
    dates = pd.date_range("2024-01-09", periods=60)
    cells = [*range(45300, 45300 + serial_count), *dates[serial_count:].strftime("%Y-%m-%d")]
    assert read_named_cells("x", cells)[0].tolist() == dates.tolist()


@pytest.mark.parametrize(
    ("name", "dates"),
    [
        ("x", BIRTH_DATES),
        ("date of birth", BIRTH_DATES[:10]),
        ("expires", pd.date_range("2020-01-13", periods=35, freq="365D")),
        ("x", pd.date_range("1990-01-13", periods=45, freq="365D")),
    ],
)
def test_two_digit_years_get_their_century(name, dates):
    values, notes = read_named_cells(name, dates.strftime("%m/%d/%y"))
    assert values.tolist() == dates.tolist()
    assert (f"to {date.today().year}" in notes) == (dates[0].year == 1940)


@pytest.mark.parametrize(
    ("cells", "expected_labels"),
    [
        (["Y", "y", "N", "n", "Y", "n", "Y"], {"Y", "N"}),
        (["M", "m", "F", "f", "M", "F", "U"], {"M", "F", "U"}),
        (["NY", "CA"] * 20 + ["ny"], {"NY", "CA"}),
        (["New York", "New York", "new  york", "Oslo"], {"New York", "Oslo"}),
        (["A", "a", "B", "b"], {"A", "a", "B", "b"}),
        (["AaBb", "AABb", "aaBb", "aabb"], {"AaBb", "AABb", "aaBb", "aabb"}),
        (["iPhone", "iPhone", "IPhone", "iphone", "iPad"], {"iPhone", "iPad"}),
        (["AA"] * 30 + ["Aa"], {"AA", "Aa"}),
        ([*"abcdefghyn" * 9, "Y", "N"], {*"abcdefghynYN"}),
    ],
)
def test_label_variants_are_merged_unless_case_has_meaning(cells, expected_labels):
    _, values, notes = read_cells(cells)
    assert set(values) == expected_labels
    assert ("merged" in notes) == (expected_labels != set(cells))
    assert read_cells(pd.Categorical(cells), "parquet")[1] == cells


def test_error_names_the_row_in_the_file_after_an_empty_row():
    lines = ["x,y", "1.5,1", ",", *(f"{number},1" for number in TEMPERATURES), "oops,1"]
    with pytest.raises(InvalidInput, match="data row 63 has 'oops'"):
        read_file("\n".join(lines).encode())


def make_named_file(name, cells):
    return make_file(cells, "csv").replace(b"x", name.encode(), 1)


REPARSED_FILES = {
    "sentinels": make_file([*TEMPERATURES, -999, -999], "csv"),
    "native sentinels": make_file([*TEMPERATURES, -999, -999], "parquet"),
    "serial dates": make_named_file("date", range(45300, 45360)),
    "serials beside dates": make_file([45300, "2024-01-25", 45301, "2024-01-26"] * 9, "csv"),
    "two-digit years": make_file(BIRTH_DATES.strftime("%m/%d/%y"), "csv"),
    "letter cases": make_file([*"YyNnY" * 9], "csv"),
    "inner spaces": make_file(["a b", "a  b", "a b", "c"] * 9, "csv"),
    "declared cases": make_file(pd.Categorical(["a\u00a0bc", "A bc", "A bc"] * 9), "parquet"),
    "errors among words": make_file(["red", "#REF!", "#N/A", "Red"] * 9, "csv"),
    "errors in a scale": make_file([1, 2, "#DIV/0!", "NA"] * 9, "csv"),
    "errors among dates": make_file(["2024-01-25", "#REF!"] * 9, "csv"),
    "errors among times": make_file(["10:30", "#REF!"] * 9, "csv"),
    "empty rows": b"x,y\n,\n1,a\n,\n2,b\n3,c\n,\nTotal,\n,\n",
}
# From Heldout 0.1.0: the fingerprint, a weighted sum of the row ids, and the column hash count.
FORMAT_1_IDENTITIES = {
    "sentinels": (3327247079720365728, 661298147663197399, 2),
    "native sentinels": (3327247079720365728, 661298147663197399, 2),
    "serial dates": (6192009505387078508, 1844133819774381157, 1),
    "serials beside dates": (-2896504741561694644, 5812625258067056195, 1),
    "two-digit years": (-2924690567895338025, 12893335892455444910, 1),
    "letter cases": (-395697805597173890, 6250925786514370186, 1),
    "inner spaces": (29522396963674982, 15342573394462745721, 1),
    "declared cases": (-2032225543881678014, 15033600230296085771, 1),
    "errors among words": (-5757226282312123964, 3217193007699703150, 1),
    "errors in a scale": (-3649288442566371112, 8473711053576715352, 1),
    "errors among dates": (9007317444192130208, 12266024114521335875, 0),
    "errors among times": (-1496398916112553669, 307822728992039318, 0),
    "empty rows": (2934534244835954592, 3722547244508265628, 0),
}


@pytest.mark.parametrize("name", REPARSED_FILES)
def test_stored_table_has_its_format_1_identity(backend, name):
    backend.files.save_dataset("table", read_file(REPARSED_FILES[name])[0])
    identity = identify_table(backend.files.load_table("table").build_identity_frame(), 0)
    assert summarize_identity(identity) == FORMAT_1_IDENTITIES[name]
