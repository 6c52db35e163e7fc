"""The report in a browser: live updates, a phone's width, print and the dark theme."""

import pytest
from playwright.sync_api import expect

from tests.browser import strict_page
from tests.support import BASELINES, make_classification_frame

UNFOLD_ALL = "document.querySelectorAll('details').forEach((details) => details.open = true)"
# Columns break content as pages do, and unlike pages they can be measured.
PAGINATE = "main { height: 700px; columns: 1; column-fill: auto; }"


@pytest.fixture
def page(browser, api):
    with strict_page(browser, api) as page:
        yield page


@pytest.fixture
def run_path(api):
    frame = make_classification_frame(classes=2, seed=131)
    studies = [*BASELINES, {"kind": "learning_curve"}]
    return api.run({"dataset": api.upload(frame), "target": "label", "studies": studies})[0]


def test_open_report_updates_after_evaluation_and_keeps_unfolded_details(api, page, run_path):
    with page.expect_response("**/events*") as stream:
        page.goto(f"{run_path}/report")
    assert stream.value.status == 204
    page.locator("#repeat summary").press("Enter")
    api.evaluate(run_path)
    expect(page.locator("#test mark").first).to_have_text("champion")
    expect(page.locator("#repeat pre")).to_be_visible()


def test_report_fits_phone_print_and_dark_theme(api, page, run_path):
    api.evaluate(run_path)
    page.goto(f"{run_path}/report")
    page.evaluate(UNFOLD_ALL)

    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 29)")
    expect(page.locator(".panels svg").first).not_to_have_css("filter", "none")

    page.set_viewport_size({"width": 360, "height": 640})
    overflows = page.locator("html, .scroll").evaluate_all(
        "(elements) => elements.map((element) => element.scrollWidth - element.clientWidth)"
    )
    assert len(overflows) > 6
    assert set(overflows) == {0}

    page.set_viewport_size({"width": 700, "height": 700})
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.add_style_tag(content=PAGINATE)
    offsets = page.locator("figure").evaluate_all(
        """(figures) => figures.map((figure) => ["figcaption", ".panels svg"].map(
            (selector) => Math.round(figure.querySelector(selector).getBoundingClientRect().x)))"""
    )
    assert len({caption_x for caption_x, _ in offsets}) > 2
    assert all(caption_x == plot_x for caption_x, plot_x in offsets)
