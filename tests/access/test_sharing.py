"""A shared dataset has one split, a cap on looks per user, and unreadable test rows."""

import io
import re

import numpy as np
import pandas as pd
import pytest

from heldout import Client, Refused
from tests.access.multi_user_service import LINEAR_STUDIES, read_all_routes, run_and_evaluate
from tests.images import encode_zip, make_class_files
from tests.support import drop_keys, make_classification_frame, make_regression_frame

BY_COLUMN = {"target": "label", "split": {"column": "part"}}
SPLITS = {"seed": 6, "test": 0.1, "validation": 0.3, "group": "a", "time": "b", "column": "c"}


def upload_and_share(multi_user_service, data, **terms):
    dataset = multi_user_service.admin.upload(data)
    response = multi_user_service.admin.put(
        f"/v1/datasets/{dataset}/share", json={"target": "label"} | terms
    )
    assert response.status_code == 200, response.text
    return dataset


def test_no_readable_route_leaks_test_rows(multi_user_service):
    user = multi_user_service.create_user("reader")
    original_frame = make_regression_frame(seed=91).assign(
        colour=["red", "blue"] * 150, id=range(1000, 1300)
    )
    original_frame["part"] = ["train"] * 180 + ["validation"] * 60 + ["test"] * 60
    marked_frame = original_frame.copy()
    marked_frame.loc[240:, ["id", "colour"]] = 7654321, "Hidden"
    marked_frame.loc[250, ["label", "a"]] = 7654321.0
    marked_frame.loc[290:, ["b", "colour"]] = None, "hidden"
    snapshots = []
    for frame in original_frame, marked_frame:
        dataset = upload_and_share(multi_user_service, frame, max_looks=2, **BY_COLUMN)
        ids = run_and_evaluate(user, {"dataset": dataset})
        documents = [
            *map(user.get_json, (f"/v1/datasets/{dataset}", f"/v1/runs/{ids['run_id']}/results"))
        ]
        snapshots.append(drop_keys(documents, ("id", "created_at", "seconds", "model_id")))
        multi_user_service.admin.delete(f"/v1/datasets/{dataset}/share").raise_for_status()
    assert snapshots[0] == snapshots[1]

    def find_leaking_routes(client, ids):
        responses = read_all_routes(client, ids)
        del responses["/v1/datasets"]
        leak_pattern = re.compile(r"\b7654321\b|Hidden|on test rows")
        return {
            path.split("/")[-1]
            for path, response in responses.items()
            if leak_pattern.search(response.text)
        }

    multi_user_service.admin.put(f"/v1/datasets/{dataset}/share", json=BY_COLUMN).raise_for_status()
    assert find_leaking_routes(user, ids) == set()
    admin_ids = run_and_evaluate(multi_user_service.admin, {"dataset": dataset} | BY_COLUMN)
    assert {"test.residuals.svg", dataset} <= find_leaking_routes(
        multi_user_service.admin, admin_ids
    )


def test_user_gets_aggregates_but_no_test_images_or_all_row_counts(multi_user_service):
    rng, file = np.random.default_rng(92), io.BytesIO()
    images = rng.integers(0, 256, (100, 4, 4))
    np.savez(file, x=np.tile(images, (2, 1, 1)), y=np.arange(200) % 2)
    spec, visible_names = {"dataset": upload_and_share(multi_user_service, file.getvalue())}, {}
    for name, client in (
        ("user", multi_user_service.create_user("viewer")),
        ("admin", multi_user_service.admin),
    ):
        run = f"/v1/runs/{run_and_evaluate(client, spec)['run_id']}"
        visible_names[name] = {file["name"] for file in client.get_json(f"{run}/artifacts")}
        visible_names[name] |= {
            finding["code"] for finding in client.get_json(f"{run}/results")["findings"]
        }
        assert client.get(f"{run}/artifacts/test.images.svg").is_success == (name == "admin")
    withheld = {name.rsplit(".", 1)[0] for name in visible_names["admin"] - visible_names["user"]}
    assert withheld == {"test.images", "test.mistakes", "test.roc", "copies_together"}
    assert {"test.confusion.svg", "test.per-class.csv", "shared_split"} <= visible_names["user"]


def test_user_cannot_see_or_exploit_the_file_names_of_shared_test_images(multi_user_service):
    files = make_class_files(12, prefix="train/") | {
        name.replace(".png", "_secret.png"): content
        for name, content in make_class_files(3, prefix="test/", first_seed=50).items()
    }
    dataset = upload_and_share(multi_user_service, encode_zip(files), test_features=True)
    user = multi_user_service.create_user("photographer")
    responses = read_all_routes(user, run_and_evaluate(user, {"dataset": dataset})).values()
    assert any(b"train/red/red" in response.content for response in responses)
    assert not [response.url for response in responses if b"_secret" in response.content]
    response = user.post("/v1/runs", json={"dataset": dataset, "features": ["file_name"]})
    assert "Remove it from features" in response.json()["detail"]


@pytest.fixture(scope="module")
def shared_dataset(multi_user_service):
    return upload_and_share(
        multi_user_service, make_classification_frame(seed=93), split={"seed": 5}, max_looks=2
    )


def test_requests_that_would_expose_test_rows_are_forbidden(multi_user_service, shared_dataset):
    user, path = multi_user_service.create_user("curious"), f"/v1/datasets/{shared_dataset}"
    uploaded_dataset = user.upload(make_classification_frame(seed=93))
    specs = [
        {"target": "a"},
        {"task": "regression"},
        *({"split": {name: value}} for name, value in SPLITS.items()),
        {"split": {"test_dataset": uploaded_dataset}},
        {"dataset": uploaded_dataset, "target": "label", "split": {"test_dataset": shared_dataset}},
    ]
    file = {"file": make_classification_frame(seed=93).to_csv(index=False).encode()}
    responses = [
        *(user.post("/v1/runs", json={"dataset": shared_dataset} | spec) for spec in specs),
        user.post("/v1/datasets", files=file, data={"parent": shared_dataset}),
        user.patch(f"{path}/ledger", json={"max_looks": None}),
        user.put(f"{path}/share", json={"target": "label", "max_looks": 99}),
        user.delete(f"{path}/share"),
        user.delete(path),
    ]
    assert [response.status_code for response in responses] == [403] * len(responses)
    # The user's upload of identical rows is not linked to the share, which would confirm them.
    run_and_evaluate(user, {"dataset": shared_dataset})
    assert user.get_json(f"/v1/datasets/{uploaded_dataset}/ledger")["rows_tested"] == 0
    assert (
        user.get_json(f"/v1/datasets/{uploaded_dataset}")["fingerprint"]
        != user.get_json(path)["fingerprint"]
    )


def test_users_have_same_split_separate_caps_and_roster_rows(
    multi_user_service, shared_dataset, tmp_path
):
    first_user, second_user = (
        multi_user_service.create_user("keen"),
        multi_user_service.create_user("calm"),
    )
    multi_user_service.create_user("absent")
    first_ids = run_and_evaluate(
        first_user, {"dataset": shared_dataset, "seed": 1, "exclude": ["a"]}
    )
    repeated_spec = first_user.get_json(f"/v1/runs/{first_ids['run_id']}")["spec"] | {"exclude": []}
    second_ids, other_user_ids = (
        run_and_evaluate(first_user, repeated_spec),
        run_and_evaluate(second_user, {"dataset": shared_dataset}),
    )
    run_ids = [ids["run_id"] for ids in (first_ids, second_ids, other_user_ids)]
    assert multi_user_service.admin.get("/v1/comparison", params={"run_id": run_ids}).json()[
        "same_validation_rows"
    ]
    evaluation = first_user.get_json(f"/v1/runs/{run_ids[1]}/test-evaluation")
    assert evaluation["prior_looks"] == 1
    assert second_user.get_json(f"/v1/runs/{run_ids[2]}/test-evaluation")["prior_looks"] == 0

    multi_user_service.admin.delete(f"/v1/runs/{run_ids[1]}").raise_for_status()
    third_run_path, _ = first_user.run({"dataset": shared_dataset, "studies": LINEAR_STUDIES})
    third_evaluation_path = f"{third_run_path}/test-evaluation"
    assert first_user.post(third_evaluation_path).json()["type"] == "urn:heldout:looks-exhausted"
    assert first_user.get("/v1/roster").status_code == 403
    multi_user_service.run_command(
        "roster",
        "--dataset",
        shared_dataset,
        "--out",
        tmp_path / "r",
        token=multi_user_service.admin.token,
    )
    roster = pd.read_csv(tmp_path / "r", index_col="user")
    counts = roster.loc[["keen", "calm", "absent"], ["runs", "looks"]]
    assert counts.to_numpy().tolist() == [[2, 2], [1, 1], [0, 0]]
    assert roster.champion["keen"] == evaluation["champion"]
    assert roster.test_loss["keen"] == pytest.approx(evaluation["rows"][0]["test_loss"])

    with Client(multi_user_service.url, token=multi_user_service.admin.token) as admin:
        all_looks = admin.roster(shared_dataset, every_look=True)
        assert all_looks[all_looks.user == "keen"].run_id.tolist() == run_ids[:2]
        admin.cap_looks(shared_dataset, 3, user="keen")
        assert first_user.post(third_evaluation_path).status_code == 202
        assert admin.ledger(shared_dataset, user="calm")["max_looks"] == 2
        admin.share(shared_dataset, target="label", split={"seed": 5}, max_looks=1)
        assert admin.ledger(shared_dataset, user="calm")["max_looks"] == 1


def test_share_and_unshare_two_files_with_selected_users(multi_user_service, tmp_path):
    member, outsider, frame = (
        multi_user_service.create_user("member"),
        multi_user_service.create_user("outsider"),
        make_classification_frame(seed=94),
    )
    frame[:240].assign(note=range(240)).to_csv(tmp_path / "train.csv", index=False)
    frame[240:].assign(note="Hidden").to_csv(tmp_path / "test.csv", index=False)
    options = "--target", "label", "--user", "member", f"--split=test_dataset={tmp_path}/test.csv"
    output = multi_user_service.run_command(
        "share", tmp_path / "train.csv", *options, token=multi_user_service.admin.token
    )
    assert "204 train, 36 validation, 60 test" in output
    path = f"/v1/datasets/{(dataset := output.split()[-1])}"
    test_dataset = member.get_json(path)["share"]["split"]["test_dataset"]
    assert dataset in [item["id"] for item in member.get_json("/v1/datasets")["items"]]
    assert outsider.get(path).status_code == 404
    assert member.get(f"/v1/datasets/{test_dataset}").status_code == 404
    refusal = member.post("/v1/runs", json={"dataset": dataset, "features": ["a", "note"]})
    assert (refusal.status_code, "Hidden" in refusal.text) == (422, False)
    run, _ = member.run({"dataset": dataset, "studies": LINEAR_STUDIES})

    with Client(multi_user_service.url, token=multi_user_service.admin.token) as admin:
        for invalid_call, expected_message in (
            (lambda: admin.share(test_dataset, target="label"), "would see test rows"),
            (lambda: admin.delete_dataset(test_dataset), "withdraw the share"),
            (lambda: admin.share(dataset, target="label", users=["membre"]), "mean 'member'"),
        ):
            with pytest.raises(Refused, match=expected_message):
                invalid_call()
        admin.unshare(dataset)
    assert member.post("/v1/runs", json={"dataset": dataset}).status_code == 422
    member.evaluate(run)
    assert member.get(f"{run}/artifacts/test.roc.svg").status_code == 404


def test_second_split_of_shared_rows_is_rejected(multi_user_service, shared_dataset):
    reordered_dataset = multi_user_service.admin.upload(make_classification_frame(seed=93)[::-1])
    for dataset in shared_dataset, reordered_dataset:
        response = multi_user_service.admin.put(
            f"/v1/datasets/{dataset}/share", json={"split": {"seed": 6}}
        )
        assert (response.status_code, "would see test rows" in response.text) == (409, True)


def test_built_in_dataset_can_be_shared(multi_user_service):
    member, non_member = (
        multi_user_service.create_user("bound"),
        multi_user_service.create_user("free"),
    )
    terms = {"split": {"test": 0.3}, "users": ["bound"]}
    multi_user_service.admin.put("/v1/datasets/breast-cancer/share", json=terms).raise_for_status()
    spec = {"dataset": "breast-cancer", "studies": LINEAR_STUDIES}
    assert [user.run(spec)[1]["split"]["test"] for user in (member, non_member)] == [172, 86]


def test_weights_on_a_share_reveal_no_test_cell_or_label(multi_user_service):
    user = multi_user_service.create_user("weigher")
    frame = make_classification_frame(seed=403).assign(
        part=["train"] * 180 + ["validation"] * 60 + ["test"] * 60,
        exposure=1000 + np.arange(300) % 7 * 100,
        sparse=(np.arange(300) % 30 == 0) * 1,
    )
    spec = {"dataset": upload_and_share(multi_user_service, frame, **BY_COLUMN)}
    response = user.post("/v1/runs", json=spec | {"weight": "sparse"})
    assert response.status_code == 403
    assert "concentrated on so few test rows" in response.text
    path, _ = user.run(spec | {"weight": "exposure", "studies": LINEAR_STUDIES})
    class_totals = np.sum(user.evaluate(path)["confusion"][0]["counts"], axis=1)
    expected = frame[240:].groupby("label").exposure.sum() / frame.exposure[240:].mean()
    assert class_totals == pytest.approx(expected.to_numpy())
