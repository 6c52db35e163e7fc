"""Authentication before the first token, with tokens, and after the last is revoked."""

import csv
import json

import pytest

from heldout import Client, Refused, ServiceError
from heldout_core import limits
from heldout_core.access.accounts import create_tokens
from heldout_core.errors import InvalidInput
from tests.access.multi_user_service import start_api_only
from tests.support import BASELINES

SPEC = {"dataset": "iris", "studies": BASELINES}


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:1234", "Origin": "http://localhost:1234"}, 404),
        ({"Host": "[::1]:8000"}, 404),
        ({"Authorization": "Bearer left-over"}, 404),
        ({"Host": "example.test"}, 403),
        ({"Host": "localhost.example.test", "Origin": "http://localhost.example.test"}, 403),
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "https://example.test", "Authorization": "Bearer x"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
    ],
    ids=str,
)
def test_without_tokens_only_local_requests_are_accepted(api, headers, expected_status):
    assert api.post("/v1/runs/none/test-evaluation", headers=headers).status_code == expected_status


def test_without_tokens_cross_site_links_are_allowed_and_frames_are_not(api):
    def get_status(path, **headers):
        return api.get(path, headers={"Sec-Fetch-Site": "cross-site"} | headers).status_code

    assert get_status("/", **{"Sec-Fetch-Dest": "document"}) == 200
    assert get_status("/docs", **{"Sec-Fetch-Dest": "iframe"}) == 403
    assert api.get("/health", headers={"Host": "example.test"}).status_code == 403


def test_non_loopback_service_rejects_requests_without_an_active_token(tmp_path):
    with start_api_only(tmp_path, "--host", "0.0.0.0") as multi_user_service:
        unauthorized_response = multi_user_service.anonymous_api.get("/v1/runs")
        assert (
            unauthorized_response.status_code,
            unauthorized_response.headers["WWW-Authenticate"],
        ) == (401, "Bearer")
        assert "heldout token create" in unauthorized_response.json()["detail"]

        admin = multi_user_service.connect_with_token(
            multi_user_service.run_command("token", "create", "admin", "--admin").strip()
        )
        assert admin.get("/v1/me", headers={"Host": "example.test"}).json()["is_admin"]
        output = multi_user_service.run_command("token", "create-class", "--count", 10)
        tokens = {row["user"]: row["token"] for row in csv.DictReader(output.splitlines())}
        student = multi_user_service.connect_with_token(tokens["student07"])
        assert student.get_json("/v1/me") == {"name": "student07", "is_admin": False}
        token_listing = multi_user_service.run_command("token", "list", "--json")
        (names := tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbffirst\r\n\r\n second \r\n")
        output = multi_user_service.run_command("token", "create-class", names)
        tokens |= {row["user"]: row["token"] for row in csv.DictReader(output.splitlines())}
        assert [*tokens][-3:] == ["student10", "first", "second"]
        assert "nothing was revoked" in multi_user_service.run_command(
            "token", "revoke", "first", "x", expected_exit_code=1
        )
        database_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("heldout.sqlite*"))
        assert b"student07" in database_bytes
        assert not any(
            token in token_listing or token.encode() in database_bytes for token in tokens.values()
        )

        multi_user_service.run_command(
            "token", "revoke", *tokens, json.loads(token_listing)[0]["id"]
        )
        for revoked_client in admin, student:
            assert "Every token" in revoked_client.get("/v1/runs").json()["detail"]


def test_loopback_service_requires_tokens_until_they_are_disabled(tmp_path):
    with start_api_only(tmp_path) as multi_user_service:
        anonymous_run_path, user = (
            multi_user_service.anonymous_api.start(SPEC),
            multi_user_service.create_user("only"),
        )
        assert [
            api.get(anonymous_run_path).status_code
            for api in (multi_user_service.anonymous_api, user)
        ] == [401, 404]

        paths = [user.start(SPEC) for _ in range(limits.QUEUED_RUNS)]
        rate_limited_response = user.post("/v1/runs", json=SPEC)
        assert (
            rate_limited_response.status_code,
            rate_limited_response.headers["Retry-After"],
        ) == (429, "10")
        user.post(f"{paths[0]}/cancel")
        user.start(SPEC)
        assert user.post(f"{paths[0]}/resume").json()["type"] == "urn:heldout:too-many-runs"
        multi_user_service.create_user("another").start(SPEC)

        assert "No token is left" in multi_user_service.run_command(
            "token", "revoke", "only", "another"
        )
        assert multi_user_service.anonymous_api.get(anonymous_run_path).status_code == 401
        multi_user_service.run_command("token", "disable", "--yes")
        assert multi_user_service.anonymous_api.get(anonymous_run_path).status_code == 200


def test_client_and_cli_send_token(multi_user_service, monkeypatch):
    token = multi_user_service.create_user("programmer").token
    with Client(multi_user_service.url, token=f"{token}\n") as client:
        assert client.run(SPEC).status()["owner"] == "programmer"
    monkeypatch.setenv("HELDOUT_TOKEN", token)
    with Client(multi_user_service.url) as client:
        assert client.runs().owner.tolist() == ["programmer"]
    with (
        Client(multi_user_service.url, token="wrong") as client,
        pytest.raises(Refused, match="revoked"),
    ):
        client.runs()
    with pytest.raises(ServiceError, match="token has spaces"):
        Client(multi_user_service.url, token="two\nlines")
    assert "HELDOUT_TOKEN" in multi_user_service.run_command("list", expected_exit_code=1)


@pytest.mark.parametrize("names", [["fine", "=1+1"], ["fine", "../x"], ["fine", ""], ["fine"] * 2])
def test_invalid_user_name_creates_no_tokens(multi_user_service, names):
    with pytest.raises(InvalidInput, match="name"):
        create_tokens(multi_user_service.database, names)
    assert "fine" not in [row["user"] for row in multi_user_service.admin.get_json("/v1/roster")]
