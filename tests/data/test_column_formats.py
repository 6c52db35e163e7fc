"""Test rows and new rows are parsed under the decisions that parsed the training table."""

import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout_core.data.feature_schema import MISSING, FeatureSchema
from heldout_core.data.preparation import prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.errors import InvalidInput
from heldout_core.readers.files import read_file
from heldout_core.readers.options import ReadOptions
from heldout_core.serving.inputs import parse_columns, parse_file, parse_rows

ROW_COUNT = 200
GENERATOR = np.random.default_rng(0)
NOISE = GENERATOR.normal(size=ROW_COUNT).round(4)
INCOMES = GENERATOR.integers(1000, 9000, ROW_COUNT)
AREAS = GENERATOR.uniform(20, 150, ROW_COUNT).round(1)
RATES = GENERATOR.integers(1, 31, ROW_COUNT)


def write_csv(columns, delimiter=","):
    return pd.DataFrame(columns).to_csv(index=False, sep=delimiter).encode()


def write_workbook(columns):
    workbook, stream = openpyxl.Workbook(), io.BytesIO()
    for row in [[*columns], *zip(*columns.values(), strict=True)]:
        workbook.active.append(row)
    workbook.save(stream)
    return stream.getvalue()


def format_german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def prepare_files(content, test_content=None, **options):
    table = read_file(content, ReadOptions(**options))[0]
    test = test_content and read_file(test_content)[0]
    features = [name for name in table.types if name != "y"]
    spec = DataSpec(dataset="d", target="y", features=features, split={"time": None})
    return prepare_table(table, spec, test)


def train_schema(content, **options):
    """The feature schema after a round trip through JSON, as in a run and an export."""
    feature_schema = prepare_files(content, **options).unsealed.feature_schema
    return FeatureSchema.model_validate_json(feature_schema.model_dump_json())


def parse_content(feature_schema, content, **options):
    return parse_file(feature_schema, content, ReadOptions(**options)).values.tolist()


GERMAN_FILE = write_csv(
    {
        name: [*map(format_german, numbers.tolist())]
        for name, numbers in {"income": INCOMES, "area": AREAS, "y": NOISE}.items()
    },
    ";",
)
PLAIN_FILE = write_csv({"income": INCOMES, "area": AREAS, "y": NOISE})


@pytest.mark.parametrize("training_file", [GERMAN_FILE, PLAIN_FILE], ids=["german", "plain"])
@pytest.mark.parametrize(
    ("text", "expected_row"),
    [
        ("income;area\n2.500;80\n3.100;95,5", [2500, 80]),
        ("income;area\n2.500;80\n3.100;95", [2500, 80]),
        ("income;area\n2500;80,125", [2500, 80.125]),
        ("income,area\n2500,80.125\n3100,95.5", [2500, 80.125]),
        ("income,area\n2500,80.125", [2500, 80.125]),
        ('income,area\n"2,500",80', [2500, 80]),
    ],
)
def test_numbers_have_one_value_in_new_rows_and_test_rows(training_file, text, expected_row):
    assert parse_content(train_schema(training_file), text.encode())[0] == expected_row
    delimiter = text[len("income")]
    header, *lines = text.split("\n")
    test_lines = [f"{header}{delimiter}y", *(f"{line}{delimiter}1" for line in lines)]
    if "80,125" not in text:
        sealed = prepare_files(training_file, "\n".join(test_lines).encode()).sealed
        assert sealed.values[0].tolist() == expected_row


def test_notation_that_contradicts_the_training_values_is_refused():
    feature_schema, content = train_schema(GERMAN_FILE), b"income;area\n2.500;80.5\n"
    with pytest.raises(InvalidInput, match=r"'income'.*2.5 with a decimal point.*`decimal`"):
        parse_content(feature_schema, content)
    assert parse_content(feature_schema, content, decimal=".") == [[2.5, 80.5]]


def test_ambiguous_cell_never_takes_its_decimal_mark_from_another_row():
    lengths = [format_german(number) for number in np.geomspace(20.5, 9000, ROW_COUNT).round(1)]
    feature_schema = train_schema(write_csv({"length": lengths, "y": NOISE}, ";"))
    assert parse_content(feature_schema, b"length,y\n2.500,1\n") == [[2500]]
    assert parse_content(feature_schema, b"length,y\n180.125,1\n") == [[180.125]]
    with pytest.raises(InvalidInput, match=r"'length'.*180.125 with a decimal point"):
        parse_content(feature_schema, b"length,y\n2.500,1\n180.125,1\n")


def test_json_strings_follow_the_training_notation_and_json_numbers_do_not():
    rows = [{"income": "2.500", "area": 80.125}, {"income": 2.5, "area": "80,125"}]
    assert parse_rows(train_schema(GERMAN_FILE), rows).values.tolist() == [
        [2500, 80.125],
        [2.5, 80.125],
    ]


def test_schema_without_formats_parses_as_format_1():
    feature_schema = train_schema(GERMAN_FILE).model_copy(update={"formats": {}})
    assert parse_content(feature_schema, b"income;area\n2.500;12%\n-999;1%") == [
        [2.5, 12],
        [-999, 1],
    ]


FRACTIONS = write_workbook({"rate": (RATES / 100).tolist(), "y": NOISE.tolist()})
PERCENTAGES = write_csv({"rate": [f"{rate}%" for rate in RATES], "y": NOISE})


@pytest.mark.parametrize(
    ("training_file", "new_file", "expected_value"),
    [
        (FRACTIONS, b"rate,y\n7%,1", 0.07),
        (FRACTIONS, b"rate,y\n0.07,1", 0.07),
        (PERCENTAGES, b"rate,y\n7%,1", 7),
        (PERCENTAGES, b"rate,y\n7,1", 7),
        (PERCENTAGES, write_workbook({"rate": [0.07], "y": [1]}), 7),
        (write_csv({"rate": RATES, "y": NOISE}), b"rate,y\n7%,1", 7),
    ],
    ids=range(6),
)
def test_percentages_get_the_training_scale(training_file, new_file, expected_value):
    assert parse_content(train_schema(training_file), new_file) == [[expected_value]]
    assert prepare_files(training_file, new_file).sealed.values.tolist() == [[expected_value]]


@pytest.mark.parametrize(
    ("training_file", "cell", "expected_message"),
    [
        (FRACTIONS, "0.2%", "0.2% can mean 0.2 or 0.002"),
        (PERCENTAGES, 0.12, "0.12 can mean 0.12% or 12%"),
        (write_csv({"rate": [f"${rate}" for rate in RATES], "y": NOISE}), "€5", "unit €"),
    ],
    ids=range(3),
)
def test_ambiguous_units_are_refused_by_column(training_file, cell, expected_message):
    with pytest.raises(InvalidInput, match=f"'rate'.*{expected_message}"):
        parse_rows(train_schema(training_file), [{"rate": cell}])


def test_codes_that_look_like_numbers_keep_their_spelling():
    training_file = write_csv({"version": ["1.1", "1.10", "beta", "rc"] * 50, "y": NOISE})
    test_file = b"version,y\n1.1,1\n1.10,2\n1.10,3\n,4\n"
    assert prepare_files(training_file, test_file).sealed.values[:, 0].tolist() == [
        0,
        1,
        1,
        MISSING,
    ]
    workbook = write_workbook({"version": [1.1], "y": [1]})
    with pytest.raises(InvalidInput, match=r"'version' has the number 1.1"):
        prepare_files(training_file, workbook)
    with pytest.raises(InvalidInput, match=r"'version' has the number 1.1"):
        parse_rows(train_schema(training_file), [{"version": 1.1}])


@pytest.mark.parametrize("is_missing_in_training", [False, True])
def test_na_has_its_training_meaning(is_missing_in_training):
    def write_cities(has_marker):
        numbers = ["NA" if has_marker else "1", *map(str, NOISE[1:])]
        cities = ["NA", *["Oslo", "Rome"] * 24, "Oslo"] * 4
        return write_csv({"city": cities, "x": numbers, "y": NOISE})

    training_file, new_file = (
        write_cities(is_missing_in_training ^ flag) for flag in (False, True)
    )
    expected, feature_schema = MISSING if is_missing_in_training else 0, train_schema(training_file)
    assert prepare_files(training_file, new_file).sealed.values[0, 0] == expected
    assert parse_content(feature_schema, new_file)[0][0] == expected
    assert parse_rows(feature_schema, [{"city": "NA", "x": 1}]).values[0, 0] == expected


def test_test_dataset_keeps_letter_cases_that_training_keeps():
    grades = pd.Categorical(["low", "LOW"] * 100)
    training_file = pd.DataFrame({"grade": grades, "y": NOISE}).to_parquet()
    sealed = prepare_files(training_file, b"grade,y\nlow,1\nlow,2\nLOW,3\n").sealed
    assert sealed.values[:, 0].tolist() == [1, 1, 0]


def test_sentinels_and_infinities_in_new_rows_are_missing():
    areas = np.where(np.arange(ROW_COUNT) < 5, 9999, AREAS)
    feature_schema = train_schema(write_csv({"area": areas, "y": NOISE}))
    cells = [9999, -999, np.inf, 999]
    for inputs in (
        parse_rows(feature_schema, [{"area": cell} for cell in cells]),
        parse_columns(feature_schema, {"area": pd.Series(cells)}, "data"),
        parse_file(feature_schema, write_csv({"area": cells}), ReadOptions()),
    ):
        np.testing.assert_array_equal(inputs.values[:, 0], [np.nan, np.nan, np.nan, 999])
        assert len(inputs.warnings) == 2


def test_test_dataset_keeps_a_number_that_is_ordinary_in_training():
    test_file = write_csv({"income": [9999] * 5 + [*range(1000, 1030)], "area": 80, "y": 1})
    assert read_file(test_file)[0].frame["income"].isna().sum() == 5
    assert prepare_files(PLAIN_FILE, test_file).sealed.values[0, 0] == 9999


@pytest.mark.parametrize("date_format", ["%m/%d/%Y", "%m/%d/%y"])
def test_dates_follow_the_training_century_and_order(date_format):
    dates = pd.date_range("1940-01-01", "1999-01-01", ROW_COUNT).strftime(date_format)
    training_file = write_csv({"joined": dates, "y": NOISE})
    expected_days = (pd.Timestamp("1950-02-01") - pd.Timestamp(0)).days
    for cell in "2/1/50", "01.02.1950", "1950-02-01", 18295:
        assert (
            parse_rows(train_schema(training_file), [{"joined": cell}]).values[0, 0]
            == expected_days
        )
    sealed = prepare_files(training_file, b"joined,y\n2/1/50,1\n2/25/50,2\n").sealed
    assert sealed.values[0, 0] == expected_days


@pytest.mark.parametrize(
    ("labels", "is_refused"),
    [
        ([">50K.", "<=50K."] * 20, True),
        ([">50K", "<=50K"] * 20 + [">50K."], True),
        (["high"] + ["<=50K"] * 3, True),
        (["1", "0"], True),
        ([">50k", "<=50k"], False),
        ([">50K", "<=50K"] * 3 + ["unknown"], False),
    ],
)
def test_test_labels_that_do_not_match_are_refused(labels, is_refused):
    training_file = write_csv({"x": NOISE, "y": [">50K", "<=50K"] * 100})
    test_file = write_csv({"x": 1, "y": labels})
    if not is_refused:
        assert prepare_files(training_file, test_file).sealed.labels[:2].tolist() == [1, 0]
        return
    with pytest.raises(InvalidInput, match=r"target 'y'.*no training row has") as error:
        prepare_files(training_file, test_file)
    assert error.value.field == "split.test_dataset"


@pytest.mark.parametrize("write_file", [write_csv, write_workbook])
def test_empty_rows_never_train_and_keep_the_row_numbers(write_file):
    columns = {"x": NOISE.tolist(), "y": AREAS.tolist()}
    for index in 0, 3, 4, 100:
        columns["x"][index] = columns["y"][index] = None
    prepared = prepare_files(content := write_file(columns))
    assert sum(map(len, prepared.parts)) == ROW_COUNT - 4
    assert AREAS[prepared.identities.index - 1].tolist() == prepared.unsealed.labels.tolist()
    values = parse_content(prepared.unsealed.feature_schema, content)
    np.testing.assert_array_equal(np.ravel(values), np.array(columns["x"], dtype=float))


def test_blank_lines_and_final_empty_rows_get_no_prediction():
    values = parse_content(train_schema(PLAIN_FILE), b"income,area\n1,2\n\n,\n3,4\n,\n,\n")
    np.testing.assert_array_equal(values, [[1, 2], [np.nan, np.nan], [3, 4]])


MIXED_SCHEMA = train_schema(
    write_csv(
        {
            "income": [*map(format_german, INCOMES.tolist())],
            "area": ["NA", *map(format_german, AREAS[1:].tolist())],
            "rate": [f"{rate}%" for rate in RATES],
            "version": ["1.1", "1.10", "beta", "007"] * 50,
            "city": ["NA", *["Oslo", "Rome", "oslo"] * 33] * 2,
            "day": pd.date_range("1940-01-01", "1999-01-01", ROW_COUNT).strftime("%d/%m/%y"),
            "y": [*map(format_german, NOISE.tolist())],
        },
        ";",
    )
)
ROWS = st.fixed_dictionaries(
    {
        "income": st.integers(500, 20_000).map(format_german) | st.sampled_from(["", "-999"]),
        "area": st.integers(20_000, 150_000).map(lambda number: format_german(number / 1000))
        | st.sampled_from(["80", "NA", "#DIV/0!", "inf"]),
        "rate": st.integers(0, 120).map("{}%".format),
        "version": st.sampled_from(["1.1", "1.10", "beta", "007", "7", "new"]),
        "city": st.sampled_from(["Oslo", "OSLO", "Rome", "NA", "null", "#REF!", ""]),
        "day": st.dates(pd.Timestamp("1935").date(), pd.Timestamp("2020").date()).map(
            "{:%d/%m/%y}".format
        ),
    }
)


@settings(max_examples=15)
@given(st.lists(ROWS, min_size=1, max_size=6))
def test_a_row_has_the_same_values_in_any_file_and_format(rows):
    expected = np.concat([parse_rows(MIXED_SCHEMA, [row]).values for row in rows])
    frame = pd.DataFrame(rows)
    contents = [
        write_csv(frame, ";"),
        write_csv(frame),
        write_workbook(frame.to_dict("list")),
        frame.to_parquet(),
        "\n".join(map(json.dumps, rows)).encode(),
    ]
    for content in contents:
        np.testing.assert_array_equal(parse_content(MIXED_SCHEMA, content), expected)
    for inputs in parse_rows(MIXED_SCHEMA, rows), parse_columns(MIXED_SCHEMA, frame, "data"):
        np.testing.assert_array_equal(inputs.values, expected)
