"""Playwright helpers for tests in Chromium."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support import require_program

expect.set_options(timeout=90_000)


@contextmanager
def launch_chromium():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=require_program("chromium")) as browser,
    ):
        yield browser


@contextmanager
def strict_page(browser, api, expected=()):
    """A page that fails its test on a console error, a dialog or an external request."""
    base_url, errors = str(api.base_url), []

    def block_external_requests(route):
        if route.request.url.startswith((base_url, "file:")):
            route.continue_()
        else:
            errors.append(route.request.url)
            route.abort()

    def record_console_error(message):
        if message.type == "error" and not any(text in message.text for text in expected):
            errors.append(message)

    with browser.new_context(base_url=base_url) as context:
        context.route("**/*", block_external_requests)
        context.on("console", record_console_error)
        context.on("weberror", errors.append)
        context.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
        yield context.new_page()
    assert errors == []


def opened(page, operation):
    block = page.locator(f".opblock[id$='-{operation}']")
    block.locator(".opblock-summary-control").click()
    expect(block.locator("button.execute")).to_be_visible()
    return block


def execute(page, block, status):
    with page.expect_response("**/v1/**") as response_info:
        block.locator("button.execute").click()
    assert response_info.value.status == status
    return response_info.value.json()
