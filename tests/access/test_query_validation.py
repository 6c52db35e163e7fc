"""On every route, an unknown id is a 404 and an unknown query parameter a 422."""

import pytest

from heldout import Client, Refused
from heldout_api.query_validation import ID_CHECKS
from tests.access.multi_user_service import list_operations, run_and_evaluate
from tests.support import make_classification_frame

# A new query parameter must be listed here or in ID_CHECKS.
NON_ID_PARAMETERS = {
    "coverage",
    "metric",
    "runs",
    "shared",
    *("after", "download", "format", "limit", "looks", "name", "offset", "state", "target"),
}
BODIES = {"rename_run": {"name": "new"}, "set_cap_on_looks": {"max_looks": 5}}
BODIES["fail_job"] = {"lease_id": "1", "message": "ValueError"}


@pytest.fixture(scope="module")
def user(multi_user_service):
    user = multi_user_service.create_user("query-user")
    user.ids = run_and_evaluate(
        user, {"dataset": user.upload(make_classification_frame(seed=141)), "target": "label"}
    )
    return user


def get_parameter_names(operation, location):
    return [p["name"] for p in operation.get("parameters", ()) if p["in"] == location]


def send_request(api, method, path, operation, ids, query=None):
    body = None if method == "GET" else BODIES.get(operation["operationId"], {})
    return api.request(method, path.format(**ids), params=query, json=body)


def test_unknown_query_parameter_is_422_on_every_route_after_authentication(
    multi_user_service, user
):
    for method, path, operation in list_operations(user):
        request = method, path, operation, user.ids
        names = get_parameter_names(operation, "query")
        for misspelled, expected in [("bogus", ""), *((f"{n}x", f"mean '{n}'?") for n in names)]:
            response = send_request(multi_user_service.admin, *request, {misspelled: "1"})
            assert response.status_code == 422, (method, path)
            [error] = response.json()["errors"]
            assert error["field"] == misspelled
            assert expected in error["message"]
        assert not operation or "422" in operation["responses"]
        response = send_request(multi_user_service.anonymous_api, *request, {"bogus": "1"})
        assert response.status_code == (422 if path == "/health" else 401), (method, path)


def test_unknown_id_is_404_on_every_route(multi_user_service, user):
    for method, path, operation in list_operations(user):
        query_names = set(get_parameter_names(operation, "query")) - NON_ID_PARAMETERS
        assert query_names <= ID_CHECKS.keys(), (method, path)
        cases = [(user.ids, {name: "unknown"}) for name in query_names]
        cases += [(user.ids | {n: "unknown"}, None) for n in get_parameter_names(operation, "path")]
        for ids, query in cases:
            response = send_request(multi_user_service.admin, method, path, operation, ids, query)
            assert response.status_code == 404, (method, path, query)
            assert "'unknown'" in response.json()["detail"]
            assert "404" in operation["responses"]


@pytest.mark.parametrize("path", ["/?dataset=", "/v1/runs?dataset=", "/v1/runs?owner="])
def test_another_users_id_in_a_filter_equals_an_unknown_id(multi_user_service, user, path):
    other_user = multi_user_service.create_user("query-other")
    value = "query-user" if "owner" in path else user.ids["dataset_id"]
    foreign_response, unknown_response = (
        other_user.get(path + value),
        other_user.get(path + "unknown"),
    )
    assert (foreign_response.status_code, foreign_response.text.replace(value, "unknown")) == (
        404,
        unknown_response.text,
    )
    assert user.get(path + value).is_success


def test_unused_built_in_name_and_empty_filter_are_valid(multi_user_service, user):
    assert user.get_json("/v1/runs?dataset=mnist")["total"] == 0
    assert user.get_json("/v1/runs?dataset=&owner=")["total"] == 1
    with Client(multi_user_service.url, token=multi_user_service.admin.token) as client:
        assert "query-user" in set(client.roster().user)
        with pytest.raises(Refused, match="no data set 'irsi'"):
            client.roster("irsi")


def test_deleted_dataset_id_still_selects_its_runs_and_looks(multi_user_service):
    user = multi_user_service.create_user("query-deleter")
    dataset = user.upload(make_classification_frame(seed=142))
    run_id = run_and_evaluate(user, {"dataset": dataset, "target": "label"})["run_id"]
    user.delete(f"/v1/datasets/{dataset}").raise_for_status()
    assert user.get_json(f"/v1/runs?dataset={dataset}")["total"] == 1
    user.delete(f"/v1/runs/{run_id}").raise_for_status()
    roster = multi_user_service.admin.get_json(f"/v1/roster?dataset={dataset}")
    assert [row["user"] for row in roster if row["looks"]] == ["query-deleter"]
