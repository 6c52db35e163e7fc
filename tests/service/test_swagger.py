"""Swagger UI, the list of runs and the report, in a real browser."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser import execute, opened, strict_page
from tests.support import BASELINES, make_classification_frame

LONG_RUNNING_MLP = {"family": "mlp", "epochs": 10_000, "batch_size": 4, "patience": None}
MARKUP = "</script><img src=x onerror=alert(1)> 豆 $x_$"


@pytest.fixture
def page(browser, api):
    with strict_page(browser, api) as page:
        yield page


def test_swagger_ui_uploads_runs_and_evaluates_and_report_renders(api, page, tmp_path):
    make_classification_frame(seed=73).replace("class 0", MARKUP).to_csv(
        file := tmp_path / "mine.csv", index=False
    )
    page.goto("/")
    page.get_by_role("link", name="Swagger UI").click()
    upload_panel = opened(page, "upload_dataset")
    upload_panel.locator("input[type=file]").set_input_files(file)
    dataset = execute(page, upload_panel, 201)

    run_panel = opened(page, "create_run")
    expect(run_panel.locator("textarea")).to_contain_text("breast-cancer")
    spec = {"dataset": dataset["id"], "target": "label", "name": MARKUP, "studies": BASELINES}
    run_panel.locator("textarea").fill(json.dumps(spec))
    run = execute(page, run_panel, 202)
    api.wait_for_success(path := f"/v1/runs/{run['id']}")

    evaluation_panel = opened(page, "create_test_evaluation")
    evaluation_panel.get_by_placeholder("run_id").fill(run["id"])
    execute(page, evaluation_panel, 202)
    accuracy = api.wait_for_success(f"{path}/test-evaluation")["rows"][0]["test_accuracy"]

    page.goto("/")
    page.locator(f"a[href*='{run['id']}']").click()
    page.get_by_role("link", name="Read the report").click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("#verdict .test")).to_contain_text(f"accuracy {accuracy:.1%}")
    page.locator("#test-details summary").click()
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    assert page.locator("img, script").count() == 0

    (report_file := tmp_path / "report.html").write_bytes(api.get(run["report"]).content)
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(report_file.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#test .panels svg").first.bounding_box()["width"] > 300


def test_report_updates_during_run_without_reload(api, page):
    studies = [*BASELINES, {"kind": "train", "model": LONG_RUNNING_MLP}]
    path = api.start({"dataset": "digits", "studies": studies})
    try:
        page.goto(f"{path}/report")
        expect(page.locator("#study-1 figure")).to_be_visible()
        expect(page.locator("#epoch")).to_contain_text("validation loss")
        expect(page.locator("#verdict")).to_contain_text("sealed")
    finally:
        api.post(f"{path}/cancel")
    expect(page.locator("#verdict")).to_contain_text("cancelled with 1 of 2 studies done")
    expect(page.locator("#progress")).to_have_count(0)
