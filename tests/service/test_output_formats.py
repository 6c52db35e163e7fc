"""CSV escapes formulas and reports it. Parquet and xlsx hold exact values."""

import csv
import io
import json
import subprocess
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest

from heldout import Client
from heldout_core.errors import InvalidInput
from heldout_core.plotting.tables import frame_to_csv, frame_to_parquet, to_csv
from heldout_core.plotting.workbooks import MAX_CELL_LENGTH, MAX_ROWS, frame_to_xlsx
from tests import support

FORMULAS = ["=1+1", "-Kx0a", "+A1", "@SUM(A1)", " =1", "\t=1", "-1+1", "--1", "-\n1", "\uff1d1+1"]
LITERALS = ["+", "-", "=", "@", "--", "+/-", "-1", "+1.5", "-1e-05", "-1,5", "-5%", "a=b", "'a"]
READERS = {"parquet": pd.read_parquet, "xlsx": partial(pd.read_excel, engine="openpyxl")}
FRAME = pd.DataFrame(np.random.default_rng(1420).normal(size=(100, 2)), columns=["a", "=b"]).assign(
    id=[f"-Kx{index}a" for index in range(100)], y=lambda frame: np.where(frame.a > 0, "+", "-")
)


@pytest.fixture(scope="module")
def model(api):
    with Client(str(api.base_url)) as client:
        studies = [{"kind": "train", "model": {"family": "linear"}}]
        yield client.run(FRAME, "y", studies=studies).evaluate().champion


def test_csv_escapes_formulas_only():
    frame = pd.DataFrame({"=name": [*FORMULAS, *LITERALS]})
    content, escaped_count = frame_to_csv(frame)
    expected = [f"'{cell}" for cell in ("=name", *FORMULAS)] + LITERALS
    for written in content, to_csv(frame.to_dict("records")):
        assert [row[0] for row in csv.reader(io.StringIO(written.decode()))] == expected
    assert escaped_count == len(FORMULAS) + 1


def test_csv_response_reports_escaped_cells(model):
    response = model.send_rows(FRAME, "csv")
    assert set(pd.read_csv(io.BytesIO(response.content)).prediction) == {"+", "-"}
    [warning] = json.loads(response.headers["Heldout-Warnings"])
    assert "100 CSV cells" in warning
    assert "Heldout-Warnings" not in model.send_rows(FRAME.drop(columns="id"), "csv").headers


@pytest.mark.parametrize("format", READERS)
def test_binary_formats_hold_exact_values(model, format):
    for response, expected in (
        (model.send_rows(FRAME, format), model.predict(FRAME)),
        (model.fetch("validation-predictions", format=format), model.validation_predictions()),
        (model.fetch("coefficients", format=format), model.coefficients()),
    ):
        actual = READERS[format](io.BytesIO(response.content))
        assert actual.to_dict("list") == expected.to_dict("list")


def test_xlsx_cells_keep_their_type():
    texts = [*FORMULAS, "{=1+1}", "https://example.com", "<r><t>a</t></r>", "<r></r></r>", "07"]
    values = [*texts, True, 7, 0.1 + 0.2, pd.Timestamp("2024-01-05 06:00")]
    frame = pd.DataFrame({"=name": [None, *values, 2**60]})
    cells = openpyxl.load_workbook(io.BytesIO(frame_to_xlsx(frame))).active["A"]
    assert [cell.value for cell in cells] == ["=name", None, *values, str(2**60)]
    assert "f" not in {cell.data_type for cell in cells}


@pytest.mark.parametrize("values", [range(MAX_ROWS + 1), ["x" * (MAX_CELL_LENGTH + 1)]])
def test_xlsx_rejects_tables_that_it_would_truncate(values):
    with pytest.raises(InvalidInput, match="format='parquet'"):
        frame_to_xlsx(pd.DataFrame({"id": values}))


def test_parquet_writes_ids_of_mixed_types_as_strings():
    ids = pd.read_parquet(io.BytesIO(frame_to_parquet(pd.DataFrame({"id": [1, "a", None]})))).id
    assert (ids[:2].tolist(), ids.isna().sum()) == (["1", "a"], 1)


@pytest.mark.parametrize("suffix", ["csv", *READERS])
def test_command_chooses_the_format_by_suffix(api, model, tmp_path, suffix):
    FRAME.to_csv(rows := tmp_path / "rows.csv", index=False)
    output = tmp_path / f"predictions.{suffix}"
    command = [support.HELDOUT, "predict", model.id, rows, "--out", output]
    environment = support.build_environment(tmp_path, url=api.base_url)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert ("leading apostrophe" in result.stderr) == (suffix == "csv")
    if suffix in READERS:
        assert READERS[suffix](output).id.tolist() == FRAME.id.tolist()
