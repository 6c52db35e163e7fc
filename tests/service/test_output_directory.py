"""Saving a run overwrites only the files that Heldout saved."""

import pytest
from typer.testing import CliRunner

from heldout import Client, ServiceError
from heldout.cli import app
from heldout.output_directory import MANIFEST_FILE


@pytest.fixture(scope="module")
def runs(api):
    with Client(str(api.base_url)) as client:
        studies = [{"kind": "train", "model": {"family": "linear"}}]
        yield [client.run(dataset, studies=studies) for dataset in ("iris", "wine")]


@pytest.mark.parametrize("name", ["train.csv", "report.html"])
def test_foreign_file_is_kept_and_nothing_is_saved(runs, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(ServiceError, match=name):
        runs[0].save(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "user data"}


def test_saved_files_are_replaced_unless_the_user_edited_them(runs, tmp_path):
    runs[0].save(tmp_path)
    first_table = (table := tmp_path / "train.csv").read_text()
    assert runs[1].save(tmp_path).read_text() == runs[1].report()
    assert table.read_text() != first_table
    table.write_text("edited")
    runs[1].save(tmp_path)
    with pytest.raises(ServiceError, match=r"train\.csv"):
        runs[0].save(tmp_path)
    assert table.read_text() == "edited"


def test_same_run_can_be_saved_again_without_a_manifest(runs, tmp_path):
    runs[0].save(tmp_path)
    (tmp_path / MANIFEST_FILE).unlink()
    assert "Renamed" in runs[0].rename("Renamed").save(tmp_path).read_text()


def test_predict_refuses_to_overwrite_its_input(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("x\n1\n")
    result = CliRunner().invoke(app, ["predict", "RUN", str(rows), "--out", str(rows)])
    assert (result.exit_code, "overwrite the input" in result.output) == (2, True)
