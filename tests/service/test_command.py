import json
import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from heldout.cli import app
from tests import support
from tests.support import BASELINES, HELDOUT, ROOT, wait_until


def run_heldout(directory, *arguments, program=HELDOUT, **extra_variables):
    env = support.build_environment(directory / "home") | {"COLUMNS": "120"} | extra_variables
    return subprocess.run(
        [program, *arguments], cwd=directory, env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_the_demo(tmp_path, source):
    """Dependencies come from the current environment; Heldout comes from the installation."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline_options, "--wheel-dir", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    else:
        support.require((ROOT / ".git").exists(), "a git checkout")
        package = f"git+{ROOT.as_uri()}"
    site_directory = tmp_path / "site"
    subprocess.run(
        [*pip, "install", *offline_options, "--target", site_directory, package], check=True
    )
    assert {path.parent.name for path in site_directory.glob("*/__init__.py")} == {
        "heldout",
        "heldout_api",
        "heldout_core",
        "heldout_worker",
    }
    demo_source = ROOT / "examples/digits.json" if source == "wheel" else "digits"
    result = run_heldout(
        tmp_path,
        "run",
        demo_source,
        "--test",
        program=site_directory / "bin/heldout",
        PYTHONPATH=site_directory,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "regularization" in result.stdout
    assert "Test evaluation" in result.stdout
    assert "Online:" not in result.stdout
    directory = tmp_path / re.search(r"Report: (.+)report.html", result.stdout)[1]
    assert (directory / "test.confusion.svg").is_file()
    assert "Verdict" in (directory / "report.html").read_text()


def test_pip_rejects_newer_python_before_resolving_dependencies(tmp_path):
    pip = [sys.executable, "-m", "pip"]
    options = ["--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *options, "--no-deps", "-w", tmp_path, ROOT], check=True)
    options += ["--python-version", "3.15", "--only-binary", ":all:", "--target", tmp_path]
    command = [*pip, "install", *options, *tmp_path.glob("*.whl")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "requires a different Python" in result.stderr


def test_run_command_uses_running_service_and_evaluates_only_on_request(tmp_path):
    support.make_classification_frame().replace("class 0", "[red]\x1b[2J").to_csv(
        tmp_path / "my data.csv", index=False
    )
    (tmp_path / "spec.json").write_text(
        json.dumps({"dataset": "my data.csv", "studies": BASELINES})
    )
    with support.start_service(tmp_path / "home") as api:
        for source in "my data.csv", "spec.json":
            result = run_heldout(tmp_path, "run", source, "--target", "label")
            assert (result.returncode, result.stderr) == (0, "")
        run_id = re.search(r"heldout test (\w+)", result.stdout)[1]
        assert run_id in api.get(re.search(r"Online: (.+)", result.stdout)[1]).text
        assert api.get(f"/v1/runs/{run_id}/test-evaluation").json()["type"] == "urn:heldout:sealed"
        first, second = (run_heldout(tmp_path, "test", run_id) for _ in range(2))
    assert first.returncode == 0
    assert "[red] [2J" in first.stdout
    assert second.returncode == 1
    assert "has had its one test evaluation" in second.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [(["missing.csv"], "no file 'missing.csv'"), (["iris", "--target", "x"], "no column 'x'")],
)
def test_rejected_request_prints_one_line_and_exits_with_status_1(
    api, tmp_path, arguments, expected_message
):
    result = run_heldout(tmp_path, "run", *arguments, "--url", str(api.base_url))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert expected_message in result.stderr


def test_serve_reports_port_in_use(api, tmp_path):
    result = run_heldout(tmp_path, "serve", "--port", str(api.base_url.port))
    assert result.returncode == 1
    assert "another --port" in result.stderr


@pytest.fixture
def command(api, tmp_path, monkeypatch):
    """Invoke the CLI in-process, which avoids interpreter startup on each call."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(*arguments, status=0):
        env = {"HELDOUT_URL": str(api.base_url), "COLUMNS": "80"}
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments and not status else result.output

    return invoke_command


def test_commands_run_yaml_regression_from_upload_to_export(command, tmp_path):
    support.make_regression_frame(seed=82).rename(columns={"label": "no"}).to_csv(
        "t.csv", sep="|", index=False
    )
    (tmp_path / "spec.yml").write_text(
        "dataset: t.csv\ntarget: no\nstudies:\n"
        "- {kind: sweep, model: {family: linear}, grid: {C: [1e-3, 1]}}"
    )
    run = command("run", "spec.yml", "--read", "delimiter=|", "--max-looks", "1", "--json")
    assert (run["state"], run["test_evaluation"]) == ("succeeded", None)
    assert [row["C"] for row in run["results"]["studies"]["sweep"]["rows"]] == [0.001, 1]
    assert (tmp_path / run["report_file"]).is_file()
    assert len(command("mistakes", run["id"], "--json")) == run["results"]["split"]["validation"]
    assert "(intercept)" in command("coefficients", run["id"])
    for arguments in ("predict", run["id"], "t.csv"), ("export", run["id"]):
        assert f"heldout test {run['id']}" in command(*arguments, status=1)
    assert command("ledger", run["spec"]["dataset"], "--json")["looks"] == []

    output = command("test", run["id"], "--refit")
    assert "baseline: mean" in output
    assert "RMSE" in output
    assert max(len(line) for line in output.splitlines() if "──" in line) <= 80
    assert len(command("predict", run["id"], "t.csv").splitlines()) == 301
    assert (tmp_path / command("export", run["id"], "--json")["file"]).is_file()
    assert "with a cap of 1" in command("ledger", run["spec"]["dataset"])
    assert "its cap is 1" in command("run", "spec.yml", "--test", status=1)


def test_runs_are_listed_named_compared_and_deleted(command, tmp_path):
    support.make_classification_frame(classes=2, seed=83).to_csv("t.csv", index=False)
    dataset = command("upload", "t.csv", "--json")["id"]
    spec = {"dataset": dataset, "target": "label", "studies": BASELINES}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    first = command("run", "spec.json", "--no-wait", "--exclude", "a").strip()
    assert "from 4 features" in command("show", first, "--wait")
    second = command("run", "spec.json", "--threshold", "costs=1:9", "--test", "--json")
    assert second["test_evaluation"]["rows"][0]["threshold"] < 0.5
    command("rename", first, "[blink]\x1b[2Jfirst")
    listing = command("list", "--dataset", dataset)
    assert {"[blink]", "[2Jfirst"} <= set(listing.split())
    assert listing.index(second["id"]) < listing.index(first)
    assert "same validation rows" in command("compare", first, second["id"])
    assert "--threshold" in command("test", first, "--threshold", "high", status=2)
    command("delete", first)
    assert "no run" in command("show", first, status=1)


def test_sigint_cancels_run_and_waiting_for_it_exits_with_status_1(api, command, tmp_path):
    long_running_mlp = {"family": "mlp", "epochs": 10_000, "batch_size": 4, "patience": None}
    spec = {
        "name": "Ctrl-C",
        "dataset": "digits",
        "studies": [{"kind": "train", "model": long_running_mlp}],
    }
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    with support.start_process(
        [HELDOUT, "run", "spec.json", "--url", str(api.base_url)]
    ) as process:
        [run] = wait_until(lambda: api.get_json("/v1/runs?name=Ctrl-C&state=running")["items"])
        with api.stream("GET", f"/v1/runs/{run['id']}/events") as events:
            assert "event: epochs" in events.iter_lines()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert "was cancelled" in command("show", run["id"], "--wait", status=1)
    assert command("resume", run["id"], "--no-wait", "--json")["state"] in ("queued", "running")
    assert command("cancel", run["id"], "--json")["state"] == "cancelled"


def test_set_option_overrides_spec_fields(api, tmp_path):
    overrides = (
        "task=regression",
        "split.test=0.2",
        "split.time=null",
        'studies=[{"kind":"baselines"}]',
    )
    flags = [f"--set={override}" for override in overrides]
    result = run_heldout(
        tmp_path,
        "run",
        "iris",
        *flags,
        "--target=petal width (cm)",
        "--json",
        "--url",
        str(api.base_url),
    )
    results = json.loads(result.stdout)["results"]
    assert (results["task"], results["split"]["test"] / 150) == (
        "regression",
        pytest.approx(0.2, abs=0.01),
    )
    assert list(results["studies"]) == ["baselines"]
