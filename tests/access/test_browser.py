"""Token authentication and error pages for browsers."""

import html
import re
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

from heldout_api.authentication import CSRF_HEADER
from heldout_core.access.accounts import revoke_tokens
from tests.access.multi_user_service import LONG_RUNNING_MODEL
from tests.browser import execute, opened, strict_page


@pytest.fixture
def page(browser, multi_user_service):
    with strict_page(browser, multi_user_service.anonymous_api, expected=["401"]) as page:
        yield page


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def test_swagger_ui_authorize_dialog_sends_token(multi_user_service, page):
    page.goto("/docs")
    execute(page, operation_block := opened(page, "get_caller"), 401)
    page.locator(".auth-wrapper button.authorize").click()
    page.locator(".modal-ux input").fill(multi_user_service.create_user("swagger").token)
    page.locator(".modal-ux button.authorize").click()
    page.locator(".modal-ux button.btn-done").click()
    assert execute(page, operation_block, 200)["name"] == "swagger"


def test_sign_in_redirects_to_live_report(multi_user_service, page):
    user, urls = multi_user_service.create_user("watcher"), []
    page.on("request", lambda request: urls.append(request.url))
    path = user.start(
        {"dataset": "iris", "studies": [{"kind": "train", "model": LONG_RUNNING_MODEL}]}
    )
    try:
        page.goto(f"{path}/report")
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
        sign_in(page, user.token)
        expect(page.locator("#epoch")).to_contain_text("validation loss")
    finally:
        user.post(f"{path}/cancel")
    expect(page.locator("#verdict")).to_contain_text("cancelled")
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Lax")
    assert not any(user.token in url for url in urls)

    page.get_by_role("link", name="All runs").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, user.token)
    expect(page.get_by_text("Signed in as watcher")).to_be_visible()
    revoke_tokens(multi_user_service.database, ["watcher"])
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


def test_sign_in_rejects_cross_origin_request_and_external_redirect(multi_user_service):
    form = {"token": multi_user_service.create_user("careful").token, "wanted": "//example.test"}
    cross_origin_response = multi_user_service.anonymous_api.post(
        "/sign-in", data=form, headers={"Origin": "https://example.test"}
    )
    assert (cross_origin_response.status_code, "Set-Cookie" in cross_origin_response.headers) == (
        403,
        False,
    )
    response = multi_user_service.anonymous_api.post("/sign-in", data=form)
    multi_user_service.anonymous_api.cookies.clear()
    assert response.next_request.url.host == "127.0.0.1"


def test_cookie_writes_only_with_its_own_csrf_token(multi_user_service):
    api = multi_user_service.anonymous_api

    def create_session(name):
        form = {"token": multi_user_service.create_user(name).token}
        response = api.post("/sign-in", data=form, headers={"Accept": "application/json"})
        api.cookies.clear()
        return response.headers["Set-Cookie"].partition(";")[0], response.json()["csrf_token"]

    def get_status(headers):
        return api.post("/v1/runs/none/cancel", headers=headers).status_code

    (cookie, csrf_token), (_, other_csrf_token) = map(create_session, ("writer", "other-writer"))
    headers = {"Cookie": cookie, CSRF_HEADER: csrf_token}
    assert get_status(headers) == 404
    for value in other_csrf_token, "", cookie.partition("=")[2], "é".encode():
        assert get_status(headers | {CSRF_HEADER: value}) == 401
    assert get_status({CSRF_HEADER: csrf_token}) == 401
    assert get_status(headers | {"Sec-Fetch-Site": "same-site"}) == 403
    assert get_status(headers | {"Origin": "https://example.test"}) == 403
    assert csrf_token not in api.get("/", headers={"Cookie": cookie}).raise_for_status().text
    revoke_tokens(multi_user_service.database, ["writer"])
    assert get_status(headers) == 401


@pytest.mark.parametrize(
    ("method", "path", "expected_status"),
    [
        ("GET", "/no/such/page", 404),
        ("GET", "/v1/runs/%3Cimg%20src=x%3E/report", 404),
        ("GET", "/v1/runs/a%2Fb", 404),
        ("GET", "/?state=lost", 422),
        ("GET", "/%00", 422),
        ("GET", "/v1/roster", 403),
        ("POST", "/", 405),
    ],
)
def test_browser_gets_error_page_with_link_to_start_page(
    multi_user_service, method, path, expected_status
):
    user = multi_user_service.create_user("lost")
    page = user.request(method, path, headers={"Accept": "text/html,*/*;q=0.8"})
    problem = user.request(method, path).json()
    assert page.status_code == problem["status"] == expected_status
    assert page.headers["Content-Type"].startswith("text/html")
    assert problem["detail"] in html.unescape(page.text)
    assert "<img" not in page.text
    [link] = re.findall(r'href="([^"]*)">Go to your data', page.text)
    prefixed_url = f"http://localhost/prefix{path}"
    assert urljoin(prefixed_url, link) == "http://localhost/prefix/"
