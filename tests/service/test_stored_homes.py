"""Homes, backups and exports of format 1 load without data loss.

Commit 6e4b445 wrote the archives in tests/homes, with the responses that it gave. They are never
edited. `format-1.tar.xz` includes the script that wrote it.
"""

import hashlib
import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from heldout import load_model
from heldout_core.errors import InvalidInput
from tests import support
from tests.support import HELDOUT, drop_keys

ARCHIVES = support.ROOT / "tests" / "homes"
CHECKSUMS = {
    "0.1.0.zip": "1773055930eaa01f0d682d7043e887f4da5d55469db2d408337106acfec787d1",
    "format-1.tar.xz": "e1efd485e0d5dc5c20daa7dd62189287677a4bdc79468634103e52130ad6444f",
}
FRAME = (
    support.make_classification_frame(80, classes=2).round(2).assign(colour=["red", "blue"] * 40)
)
ROWS = {"rows": FRAME[:3].to_dict("records")}


def assert_matches_snapshot(actual, expected, path="", tolerance=1e-5):
    """A later version may add fields, and its arithmetic may differ in the last digits."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for name, value in expected.items():
            assert_matches_snapshot(actual[name], value, f"{path}.{name}", tolerance)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_matches_snapshot(actual[index], value, f"{path}[{index}]", tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=1e-9), path
    else:
        assert (actual, type(actual)) == (expected, type(expected)), path


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(ARCHIVES / "format-1.tar.xz", directory)
    return directory


@pytest.fixture(scope="module")
def expected(archive):
    return json.loads((archive / "expected.json").read_text())


def test_fixture_archives_are_unchanged():
    for name, checksum in CHECKSUMS.items():
        assert hashlib.sha256((ARCHIVES / name).read_bytes()).hexdigest() == checksum


def test_exports_give_their_recorded_predictions(archive, expected):
    assert len(expected["exports"]) == 12
    for name, export in expected["exports"].items():
        model = load_model(archive / "exports" / name)
        table = model.predict_table(archive / "inputs" / export["input"])
        assert_matches_snapshot(table.to_dict("list"), export["table"], name)
        assert_matches_snapshot(model.card, export["card"], name)
        with pytest.raises(InvalidInput, match="coverage requires a calibration"):
            model.predict(archive / "inputs" / export["input"], coverage=0.9)


@pytest.mark.parametrize("source", ["home", "backup"])
def test_stored_home_loads_all_data_and_finishes_its_runs(archive, expected, source, tmp_path):
    environment = support.build_environment(home := tmp_path / "home")
    if source == "home":
        shutil.copytree(archive / "home", home)
    else:
        subprocess.run([HELDOUT, "restore", archive / "backup.zip"], env=environment, check=True)
    with ExitStack() as stack:
        server = stack.enter_context(
            support.start_process([HELDOUT, "api", "--port", "0"], environment)
        )
        anonymous = stack.enter_context(support.connect_api(server))
        users = {}
        for name, token in expected["tokens"].items():
            users[name] = stack.enter_context(support.Api(anonymous.base_url))
            users[name].headers["Authorization"] = f"Bearer {token}"
        assert anonymous.get("/v1/runs").status_code == 401
        assert users["revoked"].get("/v1/runs").status_code == 401
        # No worker runs yet, so unfinished runs are still as they were stored.
        check_responses(users, expected)
        check_models(users["alice"], archive, expected, tmp_path)
        stack.enter_context(
            support.start_process([HELDOUT, "worker", "--workers", "1"], environment)
        )
        check_unfinished_runs(users["teacher"], expected)
        check_seal(users, archive, expected)


def check_responses(users, expected):
    # Format 1 kept several ledgers for these rows. They are joined, with the lowest cap.
    datasets, runs = expected["datasets"], expected["runs"]
    joined_ledgers = {
        f"/v1/datasets/{datasets[name]}/ledger": [runs[run].rpartition("/")[2] for run in run_names]
        for name, run_names in {
            "capped": ["capped"],
            "reparented": ["capped"],
            "unrelated": ["capped"],
            "second_quiz": ["quiz", "second_quiz"],
        }.items()
    }
    for user, responses in expected["responses"].items():
        for path, response in responses.items():
            actual = users[user].get_json(path)
            if user == "bob" and path in joined_ledgers:
                assert [look["run_id"] for look in actual["looks"]] == joined_ledgers[path]
                assert actual["max_looks"] == 1
            else:
                assert_matches_snapshot(actual, response, f"{user}: {path}")
    dataset_names = {
        dataset["id"]: dataset["name"]
        for dataset in users["teacher"].get_json("/v1/datasets")["items"]
    }
    for run in users["teacher"].get_json("/v1/runs")["items"]:
        dataset_id = run["spec"]["dataset"]
        assert run["dataset_name"] == dataset_names.get(dataset_id, dataset_id)
    for path in expected["runs"].values():
        assert "Verdict" in users["teacher"].get(f"{path}/report").raise_for_status().text
        for artifact in users["teacher"].get_json(f"{path}/artifacts"):
            # PNG files are rendered on request, so check them for one run only.
            if not artifact["name"].endswith(".png") or path == expected["runs"]["regression"]:
                assert users["teacher"].get(artifact["url"]).is_success, artifact


def check_models(api, archive, expected, tmp_path):
    for name, export in expected["exports"].items():
        rows = archive / "inputs" / export["input"]
        response = api.post(f"{export['model']}/predictions", files={"file": rows.read_bytes()})
        assert_matches_snapshot(response.json(), export["response"], name)
        (file := tmp_path / name).write_bytes(api.get(f"{export['model']}/export").content)
        table = load_model(file).predict_table(rows)
        assert_matches_snapshot(table.to_dict("list"), export["table"], name)


def check_unfinished_runs(api, expected):
    runs = expected["runs"]
    api.post(f"{runs['cancelled']}/resume").raise_for_status()
    for name, rows_by_study in expected["finished_rows"].items():
        api.wait_for_success(runs[name])
        studies = api.get_json(f"{runs[name]}/results")["studies"]
        actual = {study: result["rows"] for study, result in studies.items()}
        assert_matches_snapshot(actual, drop_keys(rows_by_study, ["seconds"]), name, tolerance=1e-3)
    for name, evaluation in expected["evaluations"].items():
        path = runs[name]
        is_queued = name == "queued_evaluation"
        actual = (
            api.wait_for_success(f"{path}/test-evaluation") if is_queued else api.evaluate(path)
        )
        snapshot = drop_keys(evaluation, ["created_at", "seconds"])
        # Format 1 gave the constant baseline's ROC AUC an interval of positive width.
        snapshot["rows"][-1] = drop_keys(
            snapshot["rows"][-1], ["test_roc_auc_low", "test_roc_auc_high"]
        )
        assert_matches_snapshot(actual, snapshot, name, tolerance=1e-3)


def check_seal(users, archive, expected):
    alice, runs, datasets = users["alice"], expected["runs"], expected["datasets"]
    assert alice.post(f"{runs['binary']}/test-evaluation").status_code == 409
    assert users["bob"].get(runs["binary"]).status_code == 404
    path, _ = alice.run({"dataset": datasets["exam"], "studies": support.BASELINES})
    assert alice.post(f"{path}/test-evaluation").json()["type"].endswith("looks-exhausted")
    # A new upload of a stored table finds its ledger and its test rows.
    dataset = alice.upload((archive / "inputs" / "customers.csv").read_bytes())
    path, _ = alice.run({"dataset": dataset, "target": "churned", "studies": support.BASELINES})
    evaluation = alice.evaluate(path)
    assert (evaluation["prior_looks"], evaluation["previously_used"]) == (2, 0)
    ledger = alice.get_json(f"/v1/datasets/{dataset}/ledger")
    assert (len(ledger["looks"]), ledger["max_looks"]) == (3, 3)


def test_home_without_tokens_loads_all_data(tmp_path):
    shutil.unpack_archive(ARCHIVES / "0.1.0.zip", tmp_path)
    stored = json.loads((tmp_path / "answers.json").read_text())
    with support.start_service(tmp_path / "home") as api:
        for path, response in stored["answers"].items():
            assert_matches_snapshot(api.get_json(path), response, path)
        for model, response in stored["predictions"].items():
            assert_matches_snapshot(api.post(f"{model}/predictions", json=ROWS).json(), response)
            (file := tmp_path / "model").write_bytes(api.get(f"{model}/export").content)
            probabilities = load_model(file).predict_proba(FRAME[:3]).tolist()
            assert_matches_snapshot(probabilities, response["probabilities"])
        for artifact in api.get_json(f"{stored['tested']}/artifacts"):
            assert api.get(artifact["url"]).is_success
        assert "Verdict" in api.get(f"{stored['tested']}/report").text
        assert api.post(f"{stored['tested']}/test-evaluation").status_code == 409
        assert api.evaluate(stored["sealed"])["prior_looks"] == 1
        spec = api.get_json(stored["sealed"])["spec"] | {"dataset": api.upload(FRAME[::-1])}
        assert api.evaluate(api.run(spec)[0])["prior_looks"] == 2
