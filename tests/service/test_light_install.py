"""The light install, in an environment that has only its declared dependencies."""

import json
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from heldout import load_model
from tests import support
from tests.support import ROOT

LIGHT_PROJECT, FULL_PROJECT = (
    tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    for directory in (ROOT / "client", ROOT)
)
PREDICTION_SCRIPT = """
import json, sys, heldout
model = heldout.load_model(sys.argv[1])
table, scores = model.predict_table("rows.csv", coverage=0.9), model.score("rows.csv")
print(json.dumps([frame.select_dtypes("float").values.tolist() for frame in (table, scores)]))
"""


def list_dependency_files(requirements):
    """Return the installed files of `requirements` and of all that they require."""
    pending, distributions = list(requirements), {}
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if applies and name not in distributions:
            distributions[name] = metadata.distribution(name)
            pending += distributions[name].requires or []
    files = (file for distribution in distributions.values() for file in distribution.files)
    return [file for file in files if file.parts[0] != ".." and file.suffix != ".pyc"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("light")
    venv.create(directory, symlinks=True)
    [site_directory] = directory.glob("lib/*/site-packages")
    files = list_dependency_files(LIGHT_PROJECT["dependencies"])
    for file in {file.parts[0]: file for file in files}.values():
        (site_directory / file.parts[0]).symlink_to(file.dist.locate_file(file.parts[0]))
    pip, options = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    wheel_options = ["--no-build-isolation", "--wheel-dir", directory]
    subprocess.run([*pip, "wheel", *options, *wheel_options, ROOT / "client"], check=True)
    [wheel] = directory.glob("*.whl")
    python = directory / "bin/python"
    subprocess.run([*pip, "--python", python, "install", *options, wheel], check=True)
    return directory


def run_program(environment, directory, program, *arguments, **settings):
    variables = support.build_environment(directory / "home", **settings)
    variables.pop("PYTHONPATH", None)
    command = [environment / "bin" / program, *arguments]
    return subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)


def test_light_install_is_a_part_of_the_full_one_and_takes_under_500_megabytes():
    assert LIGHT_PROJECT["version"] == FULL_PROJECT["version"]
    assert set(LIGHT_PROJECT["dependencies"]) < set(FULL_PROJECT["dependencies"])
    files = list_dependency_files(LIGHT_PROJECT["dependencies"])
    assert sum(Path(file.locate()).stat().st_size for file in files) < 490e6


@pytest.mark.parametrize(
    "make_frame", [support.make_classification_frame, support.make_regression_frame]
)
def test_command_uses_a_service_and_its_export_predicts_as_in_the_full_install(
    api, environment, tmp_path, make_frame
):
    def run_heldout(*arguments):
        result = run_program(environment, tmp_path, "heldout", *arguments, url=api.base_url)
        assert result.returncode == 0, result.stderr
        return result.stdout

    frame = make_frame(seed=20)
    frame["comment"] = [
        f"{'very good' if a > 0 else 'rather poor'} item, batch {a:.3f} of the day" for a in frame.b
    ]
    frame.to_csv(tmp_path / "rows.csv", index=False)
    study = {"kind": "search", "search_budget": 1}
    spec = {"dataset": "rows.csv", "target": "label", "studies": [study]}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    run_id = json.loads(run_heldout("run", "spec.json", "--json"))["id"]
    assert "Test evaluation" in run_heldout("test", run_id)
    run_heldout("export", run_id, "--out", "model.heldout")
    result = run_program(environment, tmp_path, "python", "-c", PREDICTION_SCRIPT, "model.heldout")
    assert result.returncode == 0, result.stderr
    model = load_model(tmp_path / "model.heldout")
    rows = tmp_path / "rows.csv"
    expected_frames = model.predict_table(rows, coverage=0.9), model.score(rows)
    for actual, expected in zip(json.loads(result.stdout), expected_frames, strict=True):
        np.testing.assert_allclose(actual, expected.select_dtypes("float"), atol=1e-6)


@pytest.mark.parametrize(
    "arguments", [["serve"], ["run", "digits"], ["token", "list"], ["backup", "home.zip"]], ids=str
)
def test_commands_that_need_the_service_name_the_missing_install(environment, tmp_path, arguments):
    result = run_program(environment, tmp_path, "heldout", *arguments)
    assert result.returncode == 1
    assert "This light install has no service" in result.stderr
    assert "Traceback" not in result.stderr
