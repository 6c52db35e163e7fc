"""No route shows or changes another user's resources."""

import re

import pytest

from tests.access.multi_user_service import (
    LINEAR_STUDIES,
    call_operation,
    list_operations,
    read_all_routes,
    run_and_evaluate,
)
from tests.support import make_classification_frame

SECRET = "private"
NONEXISTENT_IDS = {
    "dataset_id": "0" * 16,
    "run_id": "1" * 16,
    "model_id": f"{'1' * 16}-2",
    "name": "x.csv",
}
BODIES = {
    "rename_run": {"name": "taken over"},
    "set_cap_on_looks": {"max_looks": 0},
    "share_dataset": {"target": "label"},
    "create_predictions": {"rows": [{"a": 1}]},
}


@pytest.fixture(scope="module")
def owner(multi_user_service):
    user = multi_user_service.create_user(f"{SECRET}-user")
    frame = (
        make_classification_frame(seed=81)
        .rename(columns={"b": f"{SECRET} b"})
        .replace("class 0", f"{SECRET} 0")
    )
    dataset = user.upload(frame)
    user.ids = run_and_evaluate(
        user, {"dataset": dataset, "target": "label", "name": f"{SECRET} run"}
    )
    return user


def get_stable_text(response):
    """A page's script has a random nonce."""
    return re.sub(r'nonce=".*?"', "", response.text)


def test_no_route_exposes_another_users_data(multi_user_service, owner):
    other_user, ids = multi_user_service.create_user("second"), owner.ids
    before = {
        path: get_stable_text(response) for path, response in read_all_routes(owner, ids).items()
    }
    assert sum(SECRET in text for text in before.values()) > 10
    for method, path, operation in list_operations(other_user):
        body = {"json": BODIES.get(operation.get("operationId"), {})} if method != "GET" else {}
        foreign_response, nonexistent_response = (
            call_operation(other_user, method, path, operation, requested_ids, **body)
            for requested_ids in (ids, NONEXISTENT_IDS)
        )
        text = get_stable_text(foreign_response)
        for name in "model_id", "run_id", "dataset_id":
            text = (
                text.replace(ids[name], NONEXISTENT_IDS[name])
                if foreign_response.is_error
                else text
            )
        assert (foreign_response.status_code, text) == (
            nonexistent_response.status_code,
            get_stable_text(nonexistent_response),
        ), (method, path)
        assert "{" not in path or foreign_response.status_code in (403, 404), (method, path)
        for secret_text in SECRET, ids["run_id"], ids["dataset_id"]:
            assert secret_text not in nonexistent_response.text, (method, path)
        if method == "GET":
            assert call_operation(
                multi_user_service.admin, method, path, operation, ids
            ).is_success, path
    after = {
        path: get_stable_text(response) for path, response in read_all_routes(owner, ids).items()
    }
    assert after == before


def test_only_health_is_public_and_cookie_is_read_only(multi_user_service, owner):
    sign_in_response = multi_user_service.anonymous_api.post(
        "/sign-in", data={"token": owner.token}
    )
    multi_user_service.anonymous_api.cookies.clear()
    cookie = {"Cookie": sign_in_response.headers["Set-Cookie"].partition(";")[0]}
    assert owner.token not in cookie["Cookie"]
    cookie_as_token = {"Authorization": f"Bearer {cookie['Cookie'].partition('=')[2]}"}
    for method, path, operation in list_operations(owner):
        for headers in [{}, cookie_as_token] + [cookie] * (method != "GET"):
            response = call_operation(
                multi_user_service.anonymous_api,
                method,
                path,
                operation,
                owner.ids,
                headers=headers,
            )
            assert response.status_code == (200 if path == "/health" else 401), (method, path)
    run = f"/v1/runs/{owner.ids['run_id']}"
    assert multi_user_service.anonymous_api.get(run, headers=cookie).is_success
    embedded_headers = cookie | {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}
    assert multi_user_service.anonymous_api.get(run, headers=embedded_headers).status_code == 403


def test_request_body_cannot_reference_another_users_resources(multi_user_service, owner):
    other_user, foreign_dataset_id = (
        multi_user_service.create_user("third"),
        owner.ids["dataset_id"],
    )
    spec = {
        "dataset": other_user.upload(make_classification_frame(seed=82)),
        "target": "label",
        "studies": LINEAR_STUDIES,
    }
    path, _ = other_user.run(spec)
    file = {"file": make_classification_frame(seed=81).to_csv(index=False).encode()}
    for response, expected_message in (
        (other_user.post("/v1/runs", json=spec | {"dataset": foreign_dataset_id}), "no data set"),
        (
            other_user.post(
                "/v1/runs", json=spec | {"split": {"test_dataset": foreign_dataset_id}}
            ),
            "no data set",
        ),
        (
            other_user.post("/v1/datasets", files=file, data={"parent": foreign_dataset_id}),
            "no data set",
        ),
        (
            other_user.post(f"{path}/test-evaluation", json={"models": [owner.ids["model_id"]]}),
            "not in",
        ),
    ):
        assert (response.status_code, expected_message in response.text) == (422, True)
    assert other_user.get(f"/v1/runs?owner={SECRET}-user").status_code == 404
    assert multi_user_service.admin.get_json(f"/v1/runs?owner={SECRET}-user")["total"] == 1
    assert other_user.get(f"/v1/datasets/iris/ledger?user={SECRET}-user").status_code == 403
    assert other_user.delete("/v1/datasets/iris").status_code in (403, 404)


@pytest.mark.parametrize("source", ["upload", "built-in"])
def test_users_of_same_table_have_separate_ledgers(multi_user_service, source):
    ledger_ids = []
    for user in (
        multi_user_service.create_user(f"{source}-1"),
        multi_user_service.create_user(f"{source}-2"),
    ):
        spec = {"dataset": "wine", "studies": LINEAR_STUDIES}
        if source == "upload":
            spec |= {"dataset": user.upload(make_classification_frame(seed=83)), "target": "label"}
        initial_ledger = user.get_json(ledger_path := f"/v1/datasets/{spec['dataset']}/ledger")
        assert (
            initial_ledger["looks"],
            initial_ledger["max_looks"],
            initial_ledger["rows_used"],
        ) == ([], None, 0)
        user.patch(ledger_path, json={"max_looks": 1})
        assert user.evaluate(user.run(spec)[0])["prior_looks"] == 0
        if source == "upload":
            spec["dataset"] = user.upload(make_classification_frame(seed=83)[::-1])
        refusal = user.post(f"{user.run(spec)[0]}/test-evaluation")
        assert refusal.json()["type"] == "urn:heldout:looks-exhausted"
        name = user.get_json("/v1/me")["name"]
        assert multi_user_service.admin.get_json(f"{ledger_path}?user={name}") == user.get_json(
            ledger_path
        )
        ledger_ids.append(initial_ledger["id"])
    assert ledger_ids[0] != ledger_ids[1]


def test_administrator_run_is_not_recorded_in_owner_ledger(multi_user_service):
    user = multi_user_service.create_user("helped")
    dataset = user.upload(make_classification_frame(seed=84), max_looks=1)
    run_and_evaluate(multi_user_service.admin, {"dataset": dataset, "target": "label"})
    assert user.get_json(f"/v1/datasets/{dataset}/ledger")["looks"] == []
    assert user.get_json("/v1/runs")["total"] == 0


def test_idempotency_keys_are_scoped_per_user(multi_user_service):
    file, key = (
        {"file": make_classification_frame(seed=85).to_csv().encode()},
        {"Idempotency-Key": "same"},
    )
    first_user, second_user = (
        multi_user_service.create_user("keyed-1"),
        multi_user_service.create_user("keyed-2"),
    )
    ids = [
        user.post("/v1/datasets", files=file, headers=key).json()["id"]
        for user in (first_user, second_user, first_user)
    ]
    assert ids[0] == ids[2] != ids[1]
