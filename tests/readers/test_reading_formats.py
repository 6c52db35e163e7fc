"""Workbooks, Parquet, JSON, archives and images, and invariants of every format."""

import gzip
import io
import json
import tracemalloc
import zipfile
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout.frames import move_index_to_columns
from heldout.sources import open_multipart_form
from heldout_core import limits
from heldout_core.data.preparation import prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.errors import InvalidInput
from heldout_core.readers.files import read_file, read_rows
from heldout_core.readers.options import ReadOptions

CSV = b"size,kind\n1.5,a\n2.5,b\n"
FRAME = pd.DataFrame({"size": [1.5, 2.5], "kind": ["a", "b"]})
GREY = np.arange(4 * 5 * 6, dtype=np.uint8).reshape(4, 5, 6)
COLOUR = np.stack([GREY, GREY + 1, GREY + 2], axis=3)


def write_to_bytes(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def make_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return write_to_bytes(workbook.save)


def make_parquet(columns, **options):
    return write_to_bytes(lambda stream: pq.write_table(pa.table(columns), stream, **options))


def make_zip(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def make_npz(**arrays):
    return write_to_bytes(lambda stream: np.savez_compressed(stream, **arrays))


def write_every_format(rows):
    names = ["size", "count", "kind", "ok", "day"]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    lines = [["" if cell is None else str(cell) for cell in row] for row in [names, *rows]]
    text = "\n".join(",".join(line) for line in lines).replace("True", "true")
    text = text.replace("False", "false")
    arff_types = ["real", "integer", "string", "{true,false}", "date yyyy-MM-dd"]
    arff_header = "".join(
        f"@attribute {name} {kind}\n" for name, kind in zip(names, arff_types, strict=True)
    )
    return [
        text.encode(),
        text.replace(",", "\t").encode("utf-16"),
        gzip.compress(text.encode(), mtime=0),
        make_zip({"table.csv": text}),
        f"@relation r\n{arff_header}@data\n{text.partition('day')[2]}".encode(),
        "\n".join(json.dumps(record, default=str) for record in records).encode(),
        json.dumps(records, default=str, indent=1).encode(),
        make_parquet({name: [record[name] for record in records] for name in names}),
        make_workbook(table=[names, *rows]),
    ]


ROWS = st.tuples(
    # Workbooks keep 15 digits.
    st.floats(-1e12, 1e12).map(lambda number: float(f"{number:.15g}")),
    st.none() | st.integers(-(10**12), 10**12),
    st.sampled_from(["None", "a b", "北京", "été", "x"]),
    st.booleans(),
    st.dates(date(1950, 1, 1), date(2100, 1, 1)),
)
SAMPLES = [
    *write_every_format([(1.5, 2, "a b", True, date(2024, 1, 5)), (2.5, 3, "x", False, date.max)]),
    make_npz(x=GREY, y=[0, 1, 0, 1]),
]
FRAGMENTS = [*'ab1.,;\t"\n #-/%{}[]:?\r\0é', "NA", "2024", "inf", "01/02/2024", "1,234", "\n1,2"]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(ROWS, min_size=1, max_size=8))
def test_every_format_gives_the_same_table(rows):
    first_table, *other_tables = (read_file(content)[0] for content in write_every_format(rows))
    assert list(first_table.types.values()) == ["number", "number", "category", "boolean", "date"]
    assert first_table.frame["size"].tolist() == [row[0] for row in rows]
    for table in other_tables:
        pd.testing.assert_frame_equal(table.frame, first_table.frame, check_exact=True)
        assert table.types == first_table.types


@st.composite
def generate_corrupted_file(draw):
    noise = draw(
        st.binary(max_size=20)
        | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join).map(str.encode)
    )
    sample = draw(st.just(b"") | st.sampled_from(SAMPLES))
    start = draw(st.integers(0, len(sample)))
    return sample[:start] + noise + sample[start + draw(st.integers(0, len(sample))) :]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(generate_corrupted_file())
def test_arbitrary_bytes_raise_only_invalid_input(content):
    with suppress(InvalidInput):
        read_file(content)
    with suppress(InvalidInput):
        read_rows(content, {"a": "number", "b": "date", "kind": "category", "column 1": "number"})


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=20))
def test_numbers_are_read_exactly(numbers):
    content = "x,y\n" + "".join(f"{number!r},a\n" for number in numbers)
    assert read_file(content.encode())[0].frame["x"].tolist() == numbers


def test_reads_workbook_with_a_title_blank_rows_and_mixed_cells():
    rows = [["Sizes"], [], [None, "size", "kind"], [None, 1.234, 1], [], [None, "2,5", "b"]]
    content = make_workbook(about=[["Read me"]], data=[*rows, [None, "#N/A", 2]])
    table, reading = read_file(content)
    expected = pd.DataFrame({"size": [1.234, 2.5, np.nan], "kind": ["1", "b", "2"]})
    pd.testing.assert_frame_equal(
        read_file(content, ReadOptions(types={"kind": "category"}))[0].frame, expected
    )
    assert (reading.format, reading.sheet, reading.header) == ("xlsx", "data", 3)
    assert table.types["size"] == "number"


def test_workbook_error_cells_are_missing_with_a_note():
    content = make_workbook(table=[["a", "b"], [1.5, "#REF!"], ["#DIV/0!", "x"], [2.5, "y"]])
    table, reading = read_file(content)
    expected = pd.DataFrame({"a": [1.5, np.nan, 2.5], "b": [None, "x", "y"]})
    pd.testing.assert_frame_equal(table.frame, expected)
    pd.testing.assert_series_equal(read_rows(content, table.types).frame["a"], expected["a"])
    assert reading.missing == ["#DIV/0!", "#REF!"]
    assert "'a', 1 error cell(s) are read as missing" in reading.notes[0]


def test_the_largest_sheet_is_read_unless_another_is_named():
    content = make_workbook(small=[["a", "b"], [1, 2]], large=[["c", "d"], [1, 2], [3, 4]])
    table, reading = read_file(content)
    assert (list(table.frame), "`sheet`" in reading.notes[0]) == (["c", "d"], True)
    assert list(read_file(content, ReadOptions(sheet="Small"))[0].frame) == ["a", "b"]
    with pytest.raises(InvalidInput, match="Did you mean 'large'"):
        read_file(content, ReadOptions(sheet="larg"))


def test_converts_parquet_types():
    table, _ = read_file(
        make_parquet(
            {
                "single": pa.array([0.1, 1], pa.float32()),
                "whole": [1, 2],
                "id": [2**62, 2**62 + 1],
                "when": pa.array([0, 10**9], pa.timestamp("ns", "Asia/Tokyo")),
                "place": [{"x": 1}, {"x": 2}],
                "tags": [["a"], []],
                "__index_level_0__": [7, 9],
            }
        )
    )
    row = [0.1, 1, str(2**62), datetime(1970, 1, 1), 1, '["a"]']
    assert table.frame.iloc[0].tolist() == row
    assert table.spellings == {"single": ["0.1", "1.0"], "whole": ["1", "2"], "place.x": ["1", "2"]}


def test_reads_spark_timestamps_and_decimals():
    columns = {"end": [datetime(9999, 12, 31), datetime(1500, 1, 1)], "x": [Decimal("1.250")] * 2}
    content = make_parquet(columns, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_file(content)[0].frame.to_dict("list") == columns


def test_infinite_parquet_dates_are_missing():
    days = pa.array([2**31 - 1, 1 - 2**31, 0], pa.date32())
    times = pa.array([2**63 - 1, 1 - 2**63, 0], pa.timestamp("us"))
    content = make_parquet({"day": days, "time": times, "x": [1, 2, 3]})
    assert "'day' has infinite dates" in read_rows(content, {"day": "date"}).warnings[0]
    table, reading = read_file(content)
    assert table.frame.count().tolist() == [1, 1, 3]
    assert "'day' has infinite dates" in reading.notes[0]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 3]),
        pd.RangeIndex(10, 14, 2, name="id"),
        pd.Index(["x", "y"], name="id"),
        pd.date_range("2024-01-01", periods=2, tz="Europe/Berlin"),
        pd.MultiIndex.from_tuples([(1, "x"), (2, "y")], names=[None, "id"]),
    ],
)
def test_parquet_index_is_read_as_the_client_uploads_it(index):
    frame = FRAME.set_axis(index).assign(Date=1)
    table, _ = read_file(frame.to_parquet())
    expected, _ = read_file(move_index_to_columns(frame).to_parquet(index=False))
    pd.testing.assert_frame_equal(table.frame, expected.frame, check_like=True)
    assert table.time_zones == expected.time_zones


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(100, name="position"), pd.date_range("2024-01-01", periods=100)]
)
def test_restored_parquet_index_keeps_the_identity_and_gives_no_trend_feature(backend, index):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), index, ["x", "y"])
    backend.files.save_dataset("table", read_file(frame.to_parquet())[0])
    table = backend.files.load_table("table")
    assert len(table.types) == 3
    pd.testing.assert_frame_equal(table.build_identity_frame(), frame.reset_index(drop=True))
    schema = prepare_table(table, DataSpec(dataset="d", target="y")).unsealed.feature_schema
    assert [feature.name for feature in schema.features if not feature.cycle] == ["x"]


def test_parquet_dictionaries_with_unused_entries_and_nulls_keep_their_rows():
    chunks = [
        pa.DictionaryArray.from_arrays([2, None, 1, 2], ["unused", "", "b"]),
        pa.DictionaryArray.from_arrays([1, 0], ["b", "a"]),
    ]
    stream = io.BytesIO()
    pq.write_table(pa.table({"x": pa.chunked_array(chunks), "y": range(6)}), stream, 4)
    cells = read_file(stream.getvalue())[0].frame["x"]
    assert cells.fillna("missing").tolist() == ["b", "missing", "missing", "b", "a", "b"]


def test_frame_with_repeated_names_keeps_its_types():
    frame = pd.DataFrame({"a": pd.Categorical([7, 10]), "b": ["1", "2"], "c": [1, 2]})
    with (
        pytest.warns(UserWarning, match="named 'x' is renamed to 'x.1'"),
        open_multipart_form(frame.set_axis(["x"] * 3, axis=1), {}) as request,
    ):
        table, _ = read_file(request["files"]["file"][1])
    assert table.types == {"x": "category", "x.1": "category", "x.2": "number"}


@pytest.mark.parametrize(
    "cells",
    [[1, 0, 1], [-5, None, 7], [None] * 3, [10**15, 1, 2], [2**63 - 1, 1, 2], [*range(150)]],
)
def test_parquet_integers_are_read_as_in_a_csv_file(cells):
    frame = pd.DataFrame({"x": pd.array(cells, "Int64"), "y": 1})
    table, _ = read_file(frame.to_parquet())
    expected, _ = read_file(frame.to_csv(index=False).encode())
    pd.testing.assert_frame_equal(table.frame, expected.frame)
    assert table.spellings == expected.spellings
    assert table.exactly_spelled_columns == expected.exactly_spelled_columns


@pytest.mark.parametrize(
    "template",
    [
        "out/part-{:05}-1b2c-c000.snappy.parquet",
        "part.{}.parquet",
        "data_{}.parquet",
        "{:08}.parquet",
        "data/train-{:05}-of-00012.parquet",
    ],
)
def test_parquet_parts_are_concatenated_in_order(template):
    files = {template.format(n): make_parquet({"n": [n], "kind": ["a"]}) for n in range(11, -1, -1)}
    markers = dict.fromkeys(["out/_SUCCESS", "out/._SUCCESS.crc", "_common_metadata"], "")
    table, reading = read_file(make_zip(files | markers))
    assert table.frame["n"].tolist() == list(range(12))
    assert reading.notes == ["12 parts are read as one table. `member` chooses one."]
    table, _ = read_file(make_zip(files), ReadOptions(member=template.format(3)))
    assert table.frame["n"].tolist() == [3]


def test_hive_partitions_become_columns(tmp_path):
    frame = pd.DataFrame(
        {"x": [1.5, 2.5, 3.5], "year": [2023, 2024, 2024], "kind": ["a b/c", None, "d"]}
    )
    frame.to_parquet(tmp_path / "table", partition_cols=["year", "kind"])
    files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*.*")}
    table, reading = read_file(make_zip(files))
    pd.testing.assert_frame_equal(table.frame, frame.astype({"year": float}))
    assert (reading.format, reading.member) == ("parquet", "table/*.parquet")


@pytest.mark.parametrize(
    "paths",
    [
        ["train.parquet", "test.parquet"],
        ["train/part-0.parquet", "test/part-0.parquet"],
        ["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"],
        ["part-0.parquet", "part-1.parquet", "_delta_log/0.json"],
    ],
)
def test_different_parquet_tables_are_not_concatenated(paths):
    files = {path: make_parquet({"n": [index], "x": [1]}) for index, path in enumerate(paths)}
    with pytest.raises(InvalidInput, match="different tables") as error_info:
        read_file(make_zip(files))
    options = ReadOptions(member=error_info.value.message.split("'")[3])
    assert read_file(make_zip(files), options)[0].frame["n"].tolist() == [1]


def test_parquet_parts_share_their_columns_and_the_row_limit(monkeypatch):
    files = {f"part-{n}.parquet": make_parquet({"a": [1, 2], "b": [3, 4]}) for n in range(2)}
    with pytest.raises(InvalidInput, match=r"'part-2.parquet' has the column 'b'"):
        read_file(make_zip(files | {"part-2.parquet": make_parquet({"a": [1]})}))
    monkeypatch.setattr(limits, "ROWS", 3)
    with pytest.raises(InvalidInput, match="4 rows"):
        read_file(make_zip(files))


def test_json_with_a_key_for_each_row_is_refused_in_linear_memory():
    content = "".join(f'{{"key{index}": 1, "y": 2}}\n' for index in range(9000)).encode()
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInput, match="9,000 rows have 9,001 different keys"):
            read_file(content)
        assert tracemalloc.get_traced_memory()[1] < 50 * len(content)
    finally:
        tracemalloc.stop()


def test_json_rows_may_differ_in_their_keys():
    table, _ = read_file(b'{"a": 1.0, "b": {"c": "x"}}\n\n{"d": 2, "a": null}\n')
    expected = pd.DataFrame({"a": [1, np.nan], "b.c": ["x", None], "d": [np.nan, 2]})
    pd.testing.assert_frame_equal(table.frame, expected)


def test_reads_the_only_table_in_a_zip():
    files = {
        "set/": "",
        "set/README.txt": "a,b\n1,2\n",
        "set/about.txt": "Sizes, by kind\nMeasured in spring, by hand\n",
        "set/sizes.names": "x",
        "__MACOSX/set/._sizes.csv": "\0",
        "set/sizes.csv": CSV,
        "set/sizes.xlsx": make_workbook(table=[["size", "kind"], [1.5, "a"], [2.5, "b"]]),
    }
    table, reading = read_file(make_zip(files))
    pd.testing.assert_frame_equal(table.frame, FRAME)
    assert (reading.compression, reading.member) == ("zip", "set/sizes.xlsx")


@pytest.mark.parametrize("other_content", [CSV.replace(b"2.5", b"3.5"), CSV + b"1,2,3\n"])
def test_member_chooses_between_two_tables(other_content):
    content = make_zip({"train.csv": CSV, "test.csv": other_content})
    with pytest.raises(InvalidInput, match=r"'train.csv', 'test.csv'.*`member`"):
        read_file(content)
    table, _ = read_file(content, ReadOptions(member="train.csv"))
    pd.testing.assert_frame_equal(table.frame, FRAME)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(CSV * 10_000),
        make_zip({"a.csv": CSV * 10_000}),
        make_npz(x=np.zeros((200, 30, 30), np.uint8), y=np.zeros(200)),
        make_parquet({"a": ["x" * 1000] * 1000, "b": [1] * 1000}),
        make_workbook(table=[["x" * 5000, "b"]] * 50),
    ],
    ids=["gzip", "zip", "npz", "parquet", "xlsx"],
)
def test_rejects_decompressed_size_over_the_limit(content, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 100_000)
    with pytest.raises(InvalidInput, match="unpacks to more than 100,000 bytes"):
        read_file(content)


def test_rejects_sheet_range_over_the_cell_limit():
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["Z1000000"] = 1, 2
    with pytest.raises(InvalidInput, match="1,000,000 rows and 26 columns"):
        read_file(write_to_bytes(workbook.save))


def test_rejects_too_many_columns(monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS", 4)
    for content in SAMPLES[:-1]:
        with pytest.raises(InvalidInput, match="5 columns, and the limit is 4"):
            read_file(content)


@pytest.mark.parametrize(
    ("arrays", "pixels"),
    [
        ({"x": GREY, "y": [7, 10, 7, 10]}, GREY),
        ({"Images": GREY[..., None].astype(int), "Labels": [[7], [10], [7], [10]]}, GREY),
        ({"X": COLOUR / 255, "y": [7, 10, 7, 10]}, COLOUR),
        ({"x": COLOUR.transpose(0, 3, 1, 2), "y": [7, 10, 7, 10]}, COLOUR),
    ],
)
def test_reads_images(arrays, pixels):
    images, reading = read_file(make_npz(**arrays))
    np.testing.assert_array_equal(images.pixels, pixels, strict=True)
    assert (images.labels.tolist(), images.classes) == ([0, 1, 0, 1], ["7", "10"])
    assert (images.train_images, reading.format) == (4, "npz")


def test_test_images_come_last_and_predictions_need_no_labels():
    content = make_npz(
        x_test=GREY[3:], y_test=["cat"], X_train=GREY[:3], y_train=["dog", "cat", "dog"]
    )
    images, _ = read_file(content)
    np.testing.assert_array_equal(images.pixels, GREY)
    assert (images.labels.tolist(), images.train_images) == ([1, 0, 1, 0], 3)
    assert read_rows(make_npz(anything=GREY), {}).labels.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (make_npz(x=GREY), "Name them x and y"),
        (make_npz(x=GREY, y=[0, 1]), "each of the 4 images"),
        (make_npz(x=GREY, y=np.array([0, 1, "a", None])), "Python objects"),
        (make_npz(x=GREY - 0.5, y=[0] * 4), "pixels from -0.5"),
        (make_npz(x=GREY[0], y=[0] * 5), r"shape \(5, 6\)"),
        (gzip.compress(CSV)[:-9], "damaged or cut short"),
        (make_parquet({"a": [1]})[:-9], "damaged or cut short"),
        (make_zip({"cat.png": "x"}), "no labels"),
        (b'{"a": 1, "b": 2}\n{"a": 1,\n', "Line 3 is not valid JSON"),
        (b'{"a": 1, "a": 2}', "'a' occurs twice"),
        (b'{"data": [{"a": 1}], "n": 1}', "one object for each row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_cause(content, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        read_file(content)
