"""Looks and caps belong to the rows, whoever uploaded or shared them."""

import io
import threading

import numpy as np
import pandas as pd
import pytest

from heldout import Client
from tests.access.multi_user_service import (
    LINEAR_STUDIES,
    LONG_RUNNING_MODEL,
    read_all_routes,
    run_and_evaluate,
)
from tests.support import make_classification_frame, wait_until

EDITS = {
    "same": lambda frame: frame,
    "reordered": lambda frame: frame[::-1],
    "rows removed": lambda frame: frame[20:],
    "column removed": lambda frame: frame.drop(columns="e"),
    "columns renamed": lambda frame: frame.set_axis([*"vwxyz", "label"], axis=1),
}


@pytest.fixture(scope="module")
def assistant(multi_user_service):
    return multi_user_service.create_user("assistant", admin=True)


def upload_and_share(administrator, data, expected_status=200, **terms):
    dataset = administrator.upload(data)
    response = administrator.put(f"/v1/datasets/{dataset}/share", json={"target": "label"} | terms)
    assert response.status_code == expected_status, response.text
    return dataset


def request_evaluation(user, dataset):
    path, _ = user.run({"dataset": dataset, "studies": LINEAR_STUDIES})
    return user.post(f"{path}/test-evaluation")


@pytest.mark.parametrize("edit", ["same", "column removed"])
def test_second_administrator_continues_look_count_under_lower_cap(
    multi_user_service, assistant, edit
):
    student, frame = (
        multi_user_service.create_user(f"repeater-{len(edit)}"),
        make_classification_frame(seed=1400 + len(edit)),
    )
    run_and_evaluate(
        student, {"dataset": upload_and_share(multi_user_service.admin, frame, max_looks=1)}
    )
    second_dataset = upload_and_share(assistant, EDITS[edit](frame), max_looks=5)
    assert request_evaluation(student, second_dataset).json()["type"].endswith("looks-exhausted")
    assistant.put(f"/v1/datasets/{second_dataset}/share", json={"max_looks": 2}).raise_for_status()
    run_id = run_and_evaluate(student, {"dataset": second_dataset})["run_id"]
    assert student.get_json(f"/v1/runs/{run_id}/test-evaluation")["prior_looks"] == 1


def test_user_created_after_both_shares_has_one_look_count(multi_user_service, assistant):
    datasets = [
        upload_and_share(administrator, make_classification_frame(seed=1420))
        for administrator in (multi_user_service.admin, assistant)
    ]
    student = multi_user_service.create_user("latecomer")
    assert [request_evaluation(student, dataset).status_code for dataset in datasets] == [202, 409]


def test_shares_with_same_test_file_have_one_look_count(multi_user_service, assistant):
    student, test_rows = (
        multi_user_service.create_user("two-assignments"),
        make_classification_frame(60, seed=1421),
    )
    datasets = [
        upload_and_share(
            user,
            make_classification_frame(seed=seed),
            split={"test_dataset": user.upload(test_rows)},
        )
        for user, seed in ((multi_user_service.admin, 1422), (assistant, 1423))
    ]
    assert [request_evaluation(student, dataset).status_code for dataset in datasets] == [202, 409]


def test_test_file_keeps_look_count_after_unshare(multi_user_service):
    student = multi_user_service.create_user("retaker")
    test_rows = make_classification_frame(60, seed=1431)
    for seed, expected_status in (1432, 202), (1433, 409):
        split = {"test_dataset": multi_user_service.admin.upload(test_rows)}
        dataset = upload_and_share(
            multi_user_service.admin, make_classification_frame(seed=seed), split=split
        )
        assert request_evaluation(student, dataset).status_code == expected_status
        multi_user_service.admin.delete(f"/v1/datasets/{dataset}/share").raise_for_status()


@pytest.mark.parametrize("case", ["known table", "second administrator"])
def test_upload_with_parent_is_linked_to_parent_share(multi_user_service, assistant, case):
    student = multi_user_service.create_user(f"editor-{len(case)}")
    frame = make_classification_frame(seed=1440 + len(case))
    run_and_evaluate(
        student, {"dataset": (parent := upload_and_share(multi_user_service.admin, frame))}
    )
    edited = frame[10:].drop(columns="b")
    administrator = multi_user_service.admin if case == "known table" else assistant
    administrator.upload(edited)
    path = f"/v1/datasets/{(dataset := administrator.upload(edited, parent=parent))}/share"
    terms = {"target": "label", "split": {"seed": 5}}
    assert administrator.put(path, json=terms).status_code == 409
    multi_user_service.admin.delete(f"/v1/datasets/{parent}/share").raise_for_status()
    assert "has seen" in administrator.put(path, json=terms).json()["detail"]
    administrator.put(path, json={"target": "label"}).raise_for_status()
    assert request_evaluation(student, dataset).status_code == 409


@pytest.mark.parametrize(("first_cap", "second_cap"), [(3, 0), (1, 2)])
def test_cap_set_through_another_upload_applies_to_later_users(
    multi_user_service, first_cap, second_cap
):
    frame = make_classification_frame(seed=1470 + first_cap)
    datasets = [
        upload_and_share(multi_user_service.admin, frame, max_looks=cap)
        for cap in (first_cap, second_cap)
    ]
    for index, dataset in enumerate(datasets):
        student = multi_user_service.create_user(f"enrolled-{first_cap}-{index}")
        assert student.get_json(f"/v1/datasets/{dataset}/ledger")["max_looks"] == second_cap


def test_second_administrator_cannot_share_another_split(multi_user_service, assistant):
    upload_and_share(multi_user_service.admin, frame := make_classification_frame(seed=1424))
    for edit in EDITS.values():
        upload_and_share(assistant, edit(frame), expected_status=409, split={"seed": 7})


def test_upload_spanning_two_shares_does_not_merge_look_counts(multi_user_service):
    student, frames = (
        multi_user_service.create_user("diligent"),
        [make_classification_frame(seed=1425), make_classification_frame(seed=1426)],
    )
    first_dataset, second_dataset = (multi_user_service.admin.upload(frame) for frame in frames)
    multi_user_service.admin.upload(pd.concat(frames))
    for dataset in first_dataset, second_dataset:
        multi_user_service.admin.put(
            f"/v1/datasets/{dataset}/share", json={"target": "label"}
        ).raise_for_status()
        assert request_evaluation(student, dataset).status_code == 202


def test_omitted_terms_keep_their_values(multi_user_service, tmp_path):
    member, outsider, frame = (
        multi_user_service.create_user("invited"),
        multi_user_service.create_user("uninvited"),
        make_classification_frame(seed=1427),
    )
    dataset = upload_and_share(
        multi_user_service.admin, frame, users=["invited"], split={"test": 0.3}, max_looks=2
    )
    terms = member.get_json(path := f"/v1/datasets/{dataset}")["share"]
    with Client(multi_user_service.url, token=multi_user_service.admin.token) as administrator:
        administrator.cap_looks(dataset, 5, user="invited")
        assert administrator.share(dataset)["share"] == terms
        assert member.get_json(f"{path}/ledger")["max_looks"] == 5
        assert administrator.share(dataset, max_looks=0)["share"] == terms | {"max_looks": 0}
    assert request_evaluation(member, dataset).status_code == 409
    frame.to_csv(file := tmp_path / "data.csv", index=False)
    for source in dataset, file:
        output = multi_user_service.run_command(
            "share", source, "--max-looks", 1, token=multi_user_service.admin.token
        )
        assert outsider.get(f"/v1/datasets/{output.split()[-1]}").status_code == 404
    multi_user_service.run_command(
        "share", dataset, "--all-users", token=multi_user_service.admin.token
    )
    assert outsider.get_json(path)["share"] == terms | {"max_looks": 1, "users": None}


@pytest.mark.parametrize("kind", ["table", "images"])
def test_class_only_in_test_rows_is_withheld(multi_user_service, kind):
    student = multi_user_service.create_user(f"speller-{kind}")
    if kind == "table":
        frame = make_classification_frame(seed=1428).assign(part=["train"] * 240 + ["test"] * 60)
        frame.loc[295:, "label"] = "Okapi"
        dataset = upload_and_share(multi_user_service.admin, frame, split={"column": "part"})
    else:
        files, rng = [io.BytesIO(), io.BytesIO()], np.random.default_rng(1429)
        for file, labels in zip(files, (["cat", "dog"], ["Okapi", "dog"]), strict=True):
            np.savez(file, x=rng.integers(0, 256, (40, 4, 4)), y=labels * 20)
        test_dataset = multi_user_service.admin.upload(files[1].getvalue())
        dataset = upload_and_share(
            multi_user_service.admin, files[0].getvalue(), split={"test_dataset": test_dataset}
        )
    responses = read_all_routes(student, run_and_evaluate(student, {"dataset": dataset}))
    responses["error"] = student.post("/v1/runs", json={"dataset": dataset, "positive": "x"})
    assert [path for path, response in responses.items() if "Okapi" in response.text] == []
    assert any("(withheld 1)" in response.text for response in responses.values())


def test_only_an_administrator_deletes_an_evaluated_run_on_a_share(multi_user_service):
    student, dataset = (
        multi_user_service.create_user("eraser"),
        upload_and_share(multi_user_service.admin, make_classification_frame(seed=1430)),
    )
    unevaluated_path, _ = student.run({"dataset": dataset, "studies": LINEAR_STUDIES})
    path = f"/v1/runs/{run_and_evaluate(student, {'dataset': dataset})['run_id']}"
    assert [student.delete(run_path).status_code for run_path in (unevaluated_path, path)] == [
        204,
        403,
    ]
    assert "Verdict" in multi_user_service.admin.get(f"{path}/report").text
    assert multi_user_service.admin.delete(path).status_code == 204


def test_revoking_a_token_ends_its_event_stream(multi_user_service):
    student, lines = multi_user_service.create_user("listener"), []
    path = student.start(
        {"dataset": "digits", "studies": [{"kind": "train", "model": LONG_RUNNING_MODEL}]}
    )

    def read_stream():
        with student.stream("GET", f"{path}/events") as response:
            lines.extend(response.iter_lines())

    (reader_thread := threading.Thread(target=read_stream)).start()
    try:
        wait_until(lambda: lines)
        multi_user_service.run_command("token", "revoke", "listener")
        reader_thread.join(30)
        assert not reader_thread.is_alive()
        assert multi_user_service.admin.get_json(path)["state"] in ("queued", "running")
    finally:
        multi_user_service.admin.post(f"{path}/cancel")
        reader_thread.join()
