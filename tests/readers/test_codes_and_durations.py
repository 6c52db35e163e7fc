"""Codes are categories and durations are seconds, and neither changes a table's row hashes."""

import io
from datetime import time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest

from heldout_core.data.identity import identify_table
from heldout_core.errors import InvalidInput
from heldout_core.readers.files import read_file
from heldout_core.readers.options import ReadOptions
from tests.readers.new_columns import read_new_column

INDICES = np.arange(120)
MINUTES = INDICES**2 % 1440
CLOCK_TIMES = [f"{minute // 60:02}:{minute % 60:02}" for minute in MINUTES]


def make_file(cells, file_format):
    frame = pd.DataFrame({"x": cells, "y": np.arange(len(cells)) ** 2 / 8})
    if file_format == "csv":
        return frame.to_csv(index=False).encode()
    if file_format == "parquet":
        return frame.to_parquet()
    workbook, stream = openpyxl.Workbook(), io.BytesIO()
    for row in [("x", "y"), *zip(cells, frame.y, strict=True)]:
        workbook.active.append(row)
    workbook.save(stream)
    return stream.getvalue()


def read_cells(cells, file_format="csv", **options):
    """The column's type, its values, and the reading notes."""
    table, reading = read_file(make_file(cells, file_format), ReadOptions(**options))
    values = [None if pd.isna(cell) else cell for cell in table.frame["x"]]
    return table.types["x"], values, " ".join(reading.notes)


@pytest.mark.parametrize(
    ("cells", "file_format", "expected"),
    [
        (pd.Categorical([7, 10, None]), "parquet", ["7", "10", None]),
        (pd.Categorical([1.5, 2.0, None]), "parquet", ["1.5", "2.0", None]),
        (pd.Categorical(["7", "10"]), "parquet", ["7", "10"]),
        (pd.Categorical(["10:30", "11:45"]), "parquet", ["10:30", "11:45"]),
        (["7", "10", None], "parquet", ["7", "10", None]),
        (["007", "120", "NA"], "csv", ["007", "120", None]),
        (["007", "120"], "xlsx", ["007", "120"]),
    ],
)
def test_codes_are_categories(cells, file_format, expected):
    assert read_cells(cells, file_format)[:2] == ("category", expected)


@pytest.mark.parametrize(
    ("cells", "file_format", "options"),
    [
        (["0", "10"], "csv", {}),
        (["07.5", "10"], "csv", {}),
        (["7.5", "10"], "parquet", {}),
        (["7", "10", "?"], "parquet", {}),
        (["007", "120"], "csv", {"types": {"x": "number"}}),
        (pd.Categorical([7, 10]), "parquet", {"types": {"x": "number"}}),
    ],
)
def test_numeric_quantities_stay_numbers(cells, file_format, options):
    assert read_cells(cells, file_format, **options)[0] == "number"


def test_arff_keeps_declared_types():
    header = "@relation r\n@attribute a numeric\n@attribute b string\n@attribute c {1,2}\n@data\n"
    table, _ = read_file(f"{header}007,15,1\n010,16,2\n".encode())
    assert table.frame.iloc[0].tolist() == [7, "15", "1"]


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_durations_match_pandas_total_seconds(file_format):
    durations = pd.to_timedelta([0, 90.5, -60, 200_000, None], unit="s")
    column_type, seconds, notes = read_cells(durations, file_format)
    assert (column_type, seconds) == ("number", [0, 90.5, -60, 200_000, None])
    assert "seconds" in notes


@pytest.mark.parametrize(
    ("cells", "file_format", "expected"),
    [
        (["00:00", "9:05", "23:59:30", "NA"], "csv", [0, 32_700, 86_370, None]),
        (["12:05 AM", "12:05 PM", "1:05:09 p.m."], "csv", [300, 43_500, 47_109]),
        (["1:23.5", "-0:01.25"], "csv", [83.5, -1.25]),
        (["1 day, 2:00:00", "3 days", "P1DT1M0.5S"], "csv", [93_600, 259_200, 86_460.5]),
        ([time(0), time(10, 30)], "parquet", [0, 37_800]),
        ([time(0), time(10, 30)], "xlsx", [0, 37_800]),
        ([timedelta(minutes=5), timedelta(hours=26)], "xlsx", [300, 93_600]),
    ],
)
def test_times_are_seconds(cells, file_format, expected):
    assert read_cells(cells, file_format)[:2] == ("number", expected)
    assert read_cells(cells, file_format, types={"x": "number"})[1] == expected
    assert read_cells(cells, file_format, types={"x": "category"})[0] == "category"


@pytest.mark.parametrize(
    ("cells", "expected_note"),
    [(["59:30", "1:02:03"], "h:mm:ss"), ([*CLOCK_TIMES, "noon"], "row 121 has 'noon'")],
)
def test_ambiguous_times_stay_categories_with_a_note(cells, expected_note):
    column_type, _, notes = read_cells(cells)
    assert column_type == "category"
    assert expected_note in notes


def test_new_rows_accept_times_only_in_duration_columns():
    seconds = read_new_column(["1:30", 60, 0.5, timedelta(0), None], "number", is_duration=True)
    np.testing.assert_array_equal(seconds, [5400, 60, 0.5, 0, np.nan])
    with pytest.raises(InvalidInput, match="durations, but data row 2 has 'noon'"):
        read_new_column(["1:30", "noon"], "number", is_duration=True)
    with pytest.raises(InvalidInput, match="'x' holds numbers, but data row 1 has '1:30'"):
        read_new_column(["1:30"], "number")


RETYPED_COLUMNS = {
    "leading zeros": ([*(f"{index % 20:05}" for index in INDICES), "NA"], "csv"),
    "many leading zeros": ([f"{index:05}" for index in INDICES], "csv"),
    "categorical integers": (pd.Categorical([*(INDICES % 7), None]), "parquet"),
    "categorical floats": (pd.Categorical(INDICES % 7 / 10), "parquet"),
    "digit strings": ([str(index % 7) for index in INDICES], "parquet"),
    "clock times": ([*CLOCK_TIMES, "NA", "", "1:05 PM", "1:05 pm"], "csv"),
    "durations as text": (pd.to_timedelta(MINUTES, unit="m"), "csv"),
    "durations": (pd.to_timedelta(MINUTES + 1, unit="m"), "parquet"),
    "durations with zeros": (pd.to_timedelta(INDICES % 3, unit="m"), "parquet"),
    "times": ([time.fromisoformat(text) for text in CLOCK_TIMES], "parquet"),
    "times in a workbook": ([time.fromisoformat(text) for text in CLOCK_TIMES], "xlsx"),
}
# From Heldout 0.1.0: the fingerprint, a weighted sum of the row ids, and the column hash count.
FORMAT_1_IDENTITIES = {
    "categorical floats": (2070467056225571839, 12600940053360526176, 1),
    "categorical integers": (-5102707576222490688, 15582263983835019529, 1),
    "clock times": (-5802549151269443972, 16926694780299894947, 2),
    "digit strings": (7307434622794079354, 10743103598804905948, 1),
    "durations": (7850454176290540335, 3603579146177522189, 2),
    "durations as text": (-8510898991717039036, 2068544384178581550, 2),
    "durations with zeros": (-7754674913486347516, 6137087015532351560, 1),
    "leading zeros": (1390410060515958922, 15870847905216506225, 1),
    "many leading zeros": (-2644530914955445977, 7058905012796157177, 1),
    "times": (-7165890510616697171, 9548968124565998913, 2),
    "times in a workbook": (-5941412475156031312, 4416623211244540241, 2),
}


def summarize_identity(identity):
    weights = np.arange(1, len(identity.rows) + 1, dtype=np.uint64)
    return identity.fingerprint, int(identity.rows @ weights), len(identity.columns)


@pytest.mark.parametrize("name", RETYPED_COLUMNS)
def test_identity_matches_format_1(name):
    table, _ = read_file(make_file(*RETYPED_COLUMNS[name]))
    identity = identify_table(table.build_identity_frame(), 0)
    assert summarize_identity(identity) == FORMAT_1_IDENTITIES[name]
