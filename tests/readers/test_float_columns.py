from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout_core.errors import InvalidInput
from heldout_core.readers import delimited, float_columns
from heldout_core.readers.files import read_file

ROW_COUNT = 600
COLUMN_FORMATS = ["{:.4f}", "{:.3f}", "{:.0f}", "{:.1f}", "{:.2e}", "{:09.2f}", "{:,.2f}", "{!r}"]
ODD_CELLS = ["", " ", "NA", "nan", "inf", "1e999", " 1.5", "+2", "1,5", "-9999", "x", "0x10", "1_0"]


def read_or_fail(content):
    try:
        table, reading = read_file(content)
    except InvalidInput as error:
        return {"error": error.message}
    values = {field.name: getattr(table, field.name) for field in fields(table)} | dict(reading)
    return {
        name: value.to_csv() if isinstance(value, pd.DataFrame) else repr(value)
        for name, value in values.items()
    }


def make_file(column_formats, scale, odd_cells, delimiter):
    values = scale * np.random.default_rng(0).exponential(size=(ROW_COUNT, len(column_formats)))
    frame = pd.DataFrame(
        [map(str.format, column_formats, row, strict=True) for row in values.tolist()]
    ).add_prefix("x")
    for row, column, cell in odd_cells:
        frame.iloc[row, column % len(column_formats)] = cell
    return frame.to_csv(index=False, sep=delimiter).encode()


@given(
    st.lists(st.sampled_from(COLUMN_FORMATS), max_size=4),
    st.sampled_from([0.003, 1, 30, 2000]),
    st.lists(
        st.tuples(st.integers(0, ROW_COUNT - 1), st.integers(0, 9), st.sampled_from(ODD_CELLS)),
        max_size=2,
    ),
    st.sampled_from(",;\t"),
)
def test_floats_from_arrow_give_the_same_table_as_strings(formats, scale, odd_cells, delimiter):
    content = make_file(["{:.4f}", "{:.5f}", *formats], scale, odd_cells, delimiter)
    expected = read_or_fail(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(float_columns, "MIN_BYTES", 0)
        assert read_or_fail(content) == expected


def test_measurements_are_parsed_without_their_strings(monkeypatch):
    monkeypatch.setattr(float_columns, "MIN_BYTES", 0)
    column_types = []
    monkeypatch.setattr(
        delimited,
        "clean_rows",
        lambda columns, _: column_types.extend(str(c.values.type) for c in columns) or columns,
    )
    read_file(make_file(["{:.4f}", "{:.4f}", "{:.0f}"], 30, [(500, 1, "")], ","))
    assert column_types == ["string", "double", "string"]
