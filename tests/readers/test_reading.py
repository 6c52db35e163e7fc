"""Reading text files: delimiters, headers, encodings and ARFF."""

import io

import numpy as np
import pandas as pd
import pytest

from heldout_core.errors import InvalidInput
from heldout_core.readers.files import read_file, read_rows
from heldout_core.readers.options import ReadOptions

CLEAN_CSV = "size,count,price,kind\n1.5,2,3000.25,NA\n2.5,3,4,a b\n3.5,,5,None\n"
EXPECTED = pd.DataFrame(
    {
        "size": [1.5, 2.5, 3.5],
        "count": [2, 3, np.nan],
        "price": [3000.25, 4, 5],
        "kind": ["NA", "a b", "None"],
    }
)
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";")
ARFF = """% A comment
@RELATION things
@attribute size INTEGER
@attribute 'count' numeric
@ATTRIBUTE price\tREAL
@attribute kind {NA, 'a b' ,None, 'not used' }
@data
1.5,2,3000.25,NA
2.5,3,4,'a b'
3.5,?,5,None
"""
ARFF_HEADER, _, ARFF_ROWS = ARFF.partition("@data")
ARFF_HEADER += "@data"
EQUIVALENT_FILES = {
    "clean": CLEAN_CSV,
    "CRLF and a BOM": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no last line end": CLEAN_CSV.strip(),
    "semicolons": SEMICOLON_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "runs of spaces": CLEAN_CSV.replace("a b", '"a b"').replace(",,", ",?,").replace(",", "   "),
    "decimal commas": SEMICOLON_CSV.replace(".", ","),
    "thousands points": SEMICOLON_CSV.replace(".", ",").replace("3000", "3.000"),
    "thousands spaces": SEMICOLON_CSV.replace(".", ",").replace("3000", "3\u00a0000"),
    "thousands commas": CLEAN_CSV.replace("3000.25", '"3,000.25"'),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "spaces and quotes": CLEAN_CSV.replace(",", ", ").replace("a b", '"a b"'),
    "title": "Prices, by size\n\n" + CLEAN_CSV,
    "padded title": "Prices,,,\n,,,\n" + CLEAN_CSV,
    "group names": "Measures,,Money,Class\n" + CLEAN_CSV,
    "units": CLEAN_CSV.replace("kind\n", "kind\ncm,-,EUR,\n"),
    "JSON Lines": "// Prices\n" + EXPECTED.to_json(orient="records", lines=True),
    "comments": "# one, two, three, four\n# five\n" + CLEAN_CSV.replace("NA\n", "NA\n# six\n"),
    "header in a comment": "# " + CLEAN_CSV,
    "separator line": "sep=;\n" + SEMICOLON_CSV,
    "empty rows": CLEAN_CSV.replace("NA\n", "NA\n\n   \n,,,\n") + ",,,\n",
    "empty last column": CLEAN_CSV.replace("\n", ",\n"),
    "separator after the rows only": CLEAN_CSV.replace("\n", ",\n").replace("kind,", "kind"),
    "footer": CLEAN_CSV + "Source: the shop,,,\n",
    "total": CLEAN_CSV + "Total,5,3009.25,\n",
    "header twice": CLEAN_CSV.replace("NA\n", "NA\nsize,count,price,kind\n"),
    "? among numbers": CLEAN_CSV.replace(",,", ",?,"),
    "NA among numbers": CLEAN_CSV.replace(",,", ",NA,"),
    "currency": CLEAN_CSV.replace("3000", "$3000").replace(",4,", ",$4,").replace(",5,", ",$ 5,"),
    "one unit": CLEAN_CSV.replace("kind\n", "kind\ncm,,,\n"),
    "code fence": f"```csv\n{CLEAN_CSV}```\n",
    "ARFF": ARFF,
    "ARFF with trailing commas": ARFF.replace("NA\n", "NA,\n").replace("None\n", "None, \n"),
    "ARFF with tabs": ARFF_HEADER + ARFF_ROWS.replace(",", "\t"),
    "ARFF with spaces": ARFF_HEADER + ARFF_ROWS.replace(",", "  "),
    "ARFF with comments": ARFF.replace("\n", " % it's checked, twice\n"),
    "ARFF without quotes": ARFF.replace("4,'a b'", "4, a b").replace("\n", "\r\n"),
}


def read_text(text, **options):
    return read_file(text if isinstance(text, bytes) else text.encode(), ReadOptions(**options))


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_frame(name):
    pd.testing.assert_frame_equal(read_text(EQUIVALENT_FILES[name])[0].frame, EXPECTED)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "empty"),
        (" \n\n", "empty"),
        ("a,b\n", "no rows"),
        ("a\n1\n2\n", "one column"),
        ("city\nNew York\nLos Angeles\nSan Diego\nLas Vegas\n", "one column"),
        ("a,b\n1.5,2,x\n2.5,3,y\n", "row 1 has 3 cell"),
        ("a,b\n1,2,x\n1,3,y\n", "row 1 has 3 cell"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "row 2 has 2 cell"),
        ("a,b\n1,x\n2,y,z\n3,x\n", "row 2 has 3 cell"),
        ("a,b\n1,x\n2,y\n(2 rows)\n", r"row 3 has 1 cell.*\(2 rows\)"),
        ("a,b\n1.5,x\n2.5,y\noops,z\n", "'a' holds numbers, but data row 3 has 'oops'.*`missing`"),
        ("a,b\n1.5,x\nbig,y\n2.5,x\n", "data row 2 has 'big'.*`types`"),
        ("a;b\n1,234;x\n5,678;y\n", "'1,234'.*`decimal`"),
        ('a,b\n1,x\n2,"y\n3,x\n4,y\n', "row 2 has a quote"),
        ('a,b\n1,x\n2,"y\n3,x\n4,"y"\n', "row 2 has a quote"),
        (ARFF.replace("None\n", "None,5%\n"), "not valid ARFF: line 10"),
        (ARFF.replace("3.5,", "big,"), "'size' holds numbers, but data row 3 has 'big'"),
        (ARFF.replace("REAL", "relational"), "line 5 has the type 'relational'"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "single image. Upload a zip"),
        ("<!DOCTYPE html><html>a,b\n1,2\n", "web page"),
    ],
)
def test_invalid_file_error_names_the_cause(content, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        read_text(content)


@pytest.mark.parametrize(
    "text",
    [
        "5.1,3.5,x\n4.9,3.0,y\n4.7,3.2,y\n",
        "1.1,3.5,x\n4.9,3.0,z\n4.7,3.2,y\n",
        "1,,\n4.9,3.0,y\n4.7,3.2,y\n",
        "p,x,s\ne,x,y\np,b,s\n",
        "  18.0   8   x\n  15.0  12   y\n   9.5   4   y\n",
        '18.0   8\t"ford torino"\n15.0   12\t"amc rebel"\n9.5   4\t"fiat"\n',
        "5,1;3,5;1\n4,9;3,0;2\n4,7;3,2;2\n",
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(text):
    table, reading = read_text(text)
    assert list(table.frame) == ["column 1", "column 2", "column 3"]
    assert (len(table.frame), reading.header) == (3, None)
    assert any("`header`" in note for note in reading.notes)


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("0,1,2", "5.1,3.5,0\n4.9,3.0,1\n"),
        ("2022,2023,2024", "5.1,3.5,1\n4.9,3.0,2\n"),
        ("name,2021,2022,2023", "a,5.1,3.5,\nb,4.9,3.0,\n"),
        ("id,2023,2024", "1,2000,2100\n2,2500,1900\n"),
        ("colour,shape,kind", "red,round,a\nblue,flat,b\n"),
        ("#,size,kind", "1,2.5,a\n2,3.5,b\n"),
    ],
)
def test_detects_unusual_headers(names, rows):
    table, reading = read_text(f"{names}\n{rows}")
    assert (list(table.frame), len(table.frame), reading.header) == (names.split(","), 2, 1)


def test_title_as_wide_as_the_table_is_skipped():
    table, reading = read_text("Sizes, by kind\nExported,today\n\nsize,kind\n1,a\n2,b\n")
    assert (list(table.frame), reading.header) == (["size", "kind"], 4)


@pytest.mark.parametrize(
    "text",
    [
        "size,kind\nFiat,1.5,a\nVolvo,2.5,b\n",
        '"size" "kind"\n"Fiat" 1.5 "a"\n"Volvo" 2.5 "b"\n',
        '"size";"kind"\n"Fiat";1,5;"a"\n"Volvo";2,5;"b"\n',
        '"","size","kind"\n"Fiat",1.5,"a"\n"Volvo",2.5,"b"\n',
    ],
)
def test_reads_row_names_as_r_writes_them(text):
    expected = pd.DataFrame({"column 1": ["Fiat", "Volvo"], "size": [1.5, 2.5], "kind": ["a", "b"]})
    pd.testing.assert_frame_equal(read_text(text)[0].frame, expected)
    assert read_rows(text.encode(), {"size": "number"}).frame["size"].tolist() == [1.5, 2.5]


@pytest.mark.parametrize("names", ["x,x,y", "x,y,x,x,y", "x,x,x.1"])
def test_duplicate_names_are_numbered_as_in_pandas(names):
    text = f"{names}\n{','.join(map(str, range(10, 11 + names.count(','))))}\n"
    table, reading = read_text(text)
    pd.testing.assert_frame_equal(table.frame, pd.read_csv(io.StringIO(text), dtype=float))
    assert "named 'x' is renamed" in reading.notes[0]
    pd.testing.assert_frame_equal(read_rows(text.encode(), table.types).frame, table.frame)


def test_duplicate_of_a_feature_is_refused_at_prediction_unless_equal():
    with pytest.raises(InvalidInput, match="2 columns are named 'x'"):
        read_rows(b"x,x\n1,2\n", {"x": "number"})
    assert read_rows(b"x,x\n1,1\n", {"x": "number"}).frame["x"].tolist() == [1]


@pytest.mark.parametrize(
    ("row", "is_skipped"),
    [("cm,kg,", True), ("cm,,", True), ("-,kg,", True), ("-,-,", False), (",,beta", False)],
)
def test_prediction_skips_units_but_not_missing_values(row, is_skipped):
    types = {"a": "number", "b": "number", "c": "category"}
    table = read_rows(f"a,b,c\n{row}\n1,2,7\n3,4,8\n".encode(), types)
    assert len(table.frame) == 3 - is_skipped
    assert any("left out as units" in warning for warning in table.warnings) == is_skipped


@pytest.mark.parametrize("name", ["footer", "total"])
def test_prediction_drops_the_same_footer_as_an_upload(name):
    table = read_rows(EQUIVALENT_FILES[name].encode(), read_text(CLEAN_CSV)[0].types)
    assert table.frame["size"].tolist() == EXPECTED["size"].tolist()
    assert any("left out as a footer" in warning for warning in table.warnings)


@pytest.mark.parametrize(
    ("types", "is_dropped"),
    [
        ({"a": "text", "b": "number", "c": "number"}, False),
        ({"a": "category", "b": "number"}, False),
        ({"a": "category", "b": "number", "c": "number"}, True),
        ({"b": "number"}, True),
    ],
)
def test_prediction_keeps_a_last_row_whose_only_cell_can_be_its_features(types, is_dropped):
    table = read_rows(b"A,b,c\nx,1,2\ny,3,4\nNew York,,\n", types)
    assert len(table.frame) == 3 - is_dropped


def test_points_among_integers_mark_thousands_in_a_file_with_semicolons():
    table, reading = read_text("gain;weight\n0;77.516\n850;83.311\nNA;1.500\n99.999;2.000\n")
    assert table.frame["gain"].dropna().tolist() == [0, 850, 99_999]
    assert table.frame["weight"].tolist() == [77_516, 83_311, 1_500, 2_000]
    assert (reading.decimal, len(reading.notes)) == (",", 1)
    assert table.build_identity_frame()["weight"].tolist() == [77.516, 83.311, 1.5, 2]
    for text in "a;b\n0;1.5\n99.999;2\n", "a,b\n0,1\n99.999,2\n", "a;b\n1.250;1\n99.999;2\n":
        assert read_text(text)[0].frame["a"][1] == 99.999


def test_thousands_point_after_the_sampled_rows_follows_the_file():
    text = "a;b\n" + "".join(f"{index % 900};0,5\n" for index in range(2500)) + "99.999;1\n"
    assert read_text(text)[0].frame["a"].iloc[-1] == 99_999


def test_options_override_detection():
    text = "x:y\nsize:code:day\n1.234:1:01/02/2024\n-999:NA:03/02/2024\n"
    table, reading = read_text(
        text,
        delimiter=":",
        header=2,
        decimal=",",
        date_order="mdy",
        missing=["-999"],
        types={"CODE": "category"},
    )
    days = pd.to_datetime(["2024-01-02", "2024-03-02"]).as_unit("us")
    expected = pd.DataFrame({"size": [1234, np.nan], "code": ["1", "NA"], "day": days})
    pd.testing.assert_frame_equal(table.frame, expected)
    assert (reading.delimiter, reading.header, reading.missing) == (":", 2, ["-999"])
    assert len(read_text("a,b\nc,d\n", header=False)[0].frame) == 2
    assert list(read_text("5,3\n4,2\n", header=True)[0].frame) == ["5", "3"]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"types": {"sise": "number"}}, "types"),
        ({"types": {"kind": "boolean"}}, "types"),
        ({"header": 30}, "header"),
        ({"encoding": "rot13"}, "encoding"),
        ({"encoding": "utf-32"}, "encoding"),
    ],
)
def test_invalid_option_error_names_the_field(options, field):
    with pytest.raises(InvalidInput) as error_info:
        read_text(CLEAN_CSV, **options)
    assert error_info.value.field == field


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-8", ["été", "女"]),
        ("utf-8-sig", ["été", "北京"]),
        ("utf-16", ["Zürich", "北京"]),
        ("utf-16-le", ["Zürich", "café"]),
        ("cp1252", ["Zürich", "café"]),
        ("gbk", ["北京市", "上海市"]),
    ],
)
def test_reads_and_reports_the_encoding(encoding, words):
    text = "n,place\n" + "".join(f"{index},{words[index % 2]}\n" for index in range(10))
    table, reading = read_text(text.encode(encoding))
    assert table.frame["place"].tolist() == words * 5
    assert text.encode(encoding).decode(reading.encoding) == text
    assert bool(reading.notes) == (not encoding.startswith("utf"))


def test_encoding_detection_reads_past_the_first_block():
    content = ("n,place\n" + "1,Bern\n" * 400_000 + "2,Zürich\n").encode("cp1252")
    assert read_text(content)[0].frame["place"].iloc[-1] == "Zürich"
    with pytest.raises(InvalidInput, match="Line 400002 is not utf-8"):
        read_text(content, encoding="utf-8")
    assert read_text("n,x\n1,Łódź\n".encode("cp1250"), encoding="cp1250")[0].frame["x"][0] == "Łódź"


def test_arff_percent_sign_within_a_name_or_value_starts_no_comment():
    table, _ = read_text(
        "@relation r\n@attribute %fat real\n@attribute level string\n@data\n"
        "5%,low% % checked\n6%,'a % b',% checked\n"
    )
    assert table.frame.to_dict("list") == {"%fat": [5, 6], "level": ["low%", "a % b"]}


def test_reads_sparse_arff_with_every_type():
    table, _ = read_text(
        "@relation r\n@attribute 'a size' real\n@attribute level {3, 1}\n@attribute who string\n"
        "@attribute day date 'MM/dd/yyyy HH:mm'\n@data\n"
        "{0 1.5, 2 'O\\'Neil, é', 3 '01/02/2024 10:30'}\n% no row\n{1 1, 3 ?}\n"
    )
    assert list(table.types.values()) == ["number", "category", "category", "date"]
    assert table.frame.iloc[0].tolist() == [1.5, "3", "O'Neil, é", pd.Timestamp("2024-01-02 10:30")]
    assert table.frame.iloc[1, :2].tolist() == [0, "1"]
    assert table.frame.iloc[1, 2:].isna().all()


@pytest.mark.parametrize(
    ("pattern", "cell", "expected"),
    [
        ('"yyyy-dd-MM"', "2024-02-01", "2024-01-02"),
        ("dd/MM/yyyy % Monday", "02/01/2024", "2024-01-02"),
        ("DD/MM/YYYY", "02/01/2024", "2024-01-02"),
        ("MMddyyyy", "01022024", "2024-01-02"),
        ("MM/yyyy", "02/2024", "2024-02-01"),
        ("\"yyyy-dd-MMM'T'hh.mm a\"", "'2024-02-JanT01.30 PM'", "2024-01-02 13:30"),
        ("", "2024-01-02T10:30:00", "2024-01-02 10:30"),
    ],
)
def test_arff_dates_follow_the_declared_format(pattern, cell, expected):
    header = f"@relation r\n@attribute day date {pattern}\n@attribute y real\n@data\n"
    days = read_text(f"{header}{cell},1\n?,2\n")[0].frame["day"]
    assert days.tolist() == [pd.Timestamp(expected), pd.NaT]
    with pytest.raises(InvalidInput, match=r"'day'.*soon"):
        read_text(f"{header}{cell},1\nsoon,2\n")


def test_prediction_rows_get_the_expected_names_and_types():
    expected = {"Size": "number", "zip": "category", "day": "date", "absent": "number"}
    text = "Export\nSIZE;zip;day;note;note\n1,5;01.0;20240105;inf;x\n"
    table = read_rows(text.encode(), expected)
    assert table.types == {"Size": "number", "zip": "category", "day": "date", "note": "text"}
    assert table.frame.iloc[0, :3].tolist() == [1.5, "01.0", pd.Timestamp("2024-01-05")]
    with pytest.raises(InvalidInput, match="'Size' holds numbers, but data row 2 has 'x'"):
        read_rows(b"size,b\n1,a\nx,b\n", expected)


@pytest.mark.parametrize(
    ("text", "expected", "row"),
    [
        ("size\n1,5\n", {"size": "number"}, [1.5]),
        ("home town\nNew York\n", {"home town": "category"}, ["New York"]),
        ("a,b\n", {"column 1": "category", "column 2": "category"}, ["a", "b"]),
        ("7\n", {"column 1": "number"}, [7]),
        ("1,2,3,4\n", {f"column {index}": "number" for index in range(1, 5)}, [1, 2, 3, 4]),
        ("0,1\n5,6\n", {"0": "number", "1": "number"}, [5, 6]),
        ('{"a": 2.0, "b": true}', {"a": "category", "b": "boolean"}, ["2", "true"]),
    ],
)
def test_reads_a_single_prediction_row(text, expected, row):
    table = read_rows(text.encode(), expected)
    assert (table.types, table.frame.to_numpy().tolist()) == (expected, [row])
