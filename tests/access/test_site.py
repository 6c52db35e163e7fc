"""The whole job, from a file to predictions, in Chromium and in Firefox."""

import io
from contextlib import ExitStack
from functools import cache

import pandas as pd
import pytest
from selenium.webdriver.common.by import By

from heldout import load_model
from tests.access.multi_user_service import LONG_RUNNING_MODEL
from tests.images import encode_zip, make_class_files
from tests.support import BASELINES, make_classification_frame, make_regression_frame
from tests.webdriver import (
    DESKTOP_WIDTH,
    PHONE_WIDTH,
    KeyboardUser,
    MouseUser,
    launch_browser,
)

MARKUP = "\"'><img src=x onerror=x()>{{7*7}}"
TARGET, NOTES_COLUMN = f"y {MARKUP}", f"notes {MARKUP}"
# Each pair of values of two parameters occurs at least once.
JOBS = [
    ("chromium", DESKTOP_WIDTH, False, MouseUser),
    ("chromium", PHONE_WIDTH, True, KeyboardUser),
    ("firefox", DESKTOP_WIDTH, True, KeyboardUser),
    ("firefox", PHONE_WIDTH, False, KeyboardUser),
    ("firefox", PHONE_WIDTH, True, MouseUser),
]


@pytest.fixture(scope="module")
def get_driver(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def get_driver(name):
            return stack.enter_context(launch_browser(name, tmp_path_factory.mktemp("downloads")))

        yield get_driver


def make_frame(seed):
    frame = make_classification_frame(120, classes=2, seed=seed).round(3)
    frame["zone"], frame[NOTES_COLUMN] = [10, 20, 30] * 40, [MARKUP, None] * 60
    return frame.replace("class 0", MARKUP).rename(columns={"label": TARGET})


def check_page(user):
    """The page fits the screen, names each control, and has made no element from a user's text."""
    run_script = user.driver.execute_script
    assert run_script("return innerWidth") == user.width
    assert run_script("return document.documentElement.scrollWidth") <= user.width
    assert user.find_unnamed_control() is None
    assert not user.driver.find_elements(By.CSS_SELECTOR, "[onerror], script:not([nonce])")
    resources = run_script("return performance.getEntriesByType('resource').map((r) => r.name)")
    assert all(url.startswith(user.base_url) for url in resources)


def get_refusal(user, name):
    """Return the message beside a refused control, which has the focus."""
    message_id = user.wait_until(lambda: user.find_control(name).get_attribute("aria-errormessage"))
    assert user.driver.switch_to.active_element == user.find_control(name)
    check_page(user)
    return user.get_text(f".field #{message_id}")


def sign_in(user, token):
    user.fill("Token", token)
    user.press("Sign in")
    user.wait_for_text("header", "Signed in as")


@pytest.mark.parametrize("job_index", range(len(JOBS)), ids=lambda index: JOBS[index][0])
def test_whole_job(job_index, get_driver, request, tmp_path):
    browser_name, width, uses_tokens, user_class = JOBS[job_index]
    if uses_tokens:
        api = request.getfixturevalue("multi_user_service").create_user(f"analyst-{job_index}")
    else:
        api = request.getfixturevalue("api")
    user = user_class(get_driver(browser_name), api.base_url, width)
    frame, file = make_frame(170 + job_index), tmp_path / f"<img src=x onerror=x()>{job_index}.csv"
    user.open_path("/runs/unknown")
    if uses_tokens:
        user.fill("Token", "wrong")
        user.press("Sign in")
        assert "unknown or revoked" in get_refusal(user, "Token")
        sign_in(user, api.token)
    user.wait_for_text("main", "There is no run 'unknown'")
    user.press("Go to your data")

    upload_file(user, frame, file)
    run = start_run(user, api, file, is_quick=job_index > 0)
    evaluate_once(user, api, run)
    download_results(user, api, run, frame, tmp_path)
    cancel_and_resume(user, api, run, file)
    if uses_tokens:
        user.press("Sign out")
        user.find_control("Token")
    assert not user.driver.script_errors


def upload_file(user, frame, file):
    (empty_file := file.with_name("empty.csv")).touch()
    user.choose_files("Drop a file", empty_file)
    assert "empty" in get_refusal(user, "Drop a file")
    frame.to_csv(file, index=False)
    user.choose_files("Drop a file", file)
    user.wait_for_text("h1", file.name)
    assert MARKUP in user.get_text("#preview tbody")
    assert "60" in user.get_text("#columns tbody tr:last-child .number")


def start_run(user, api, file, is_quick):
    user.select(f"Type of {NOTES_COLUMN}", "date")
    user.press("Leave out b")
    if is_quick:
        user.press("Quick")
    user.press("Apply the types")
    assert NOTES_COLUMN in get_refusal(user, f"Type of {NOTES_COLUMN}")
    user.select(f"Type of {NOTES_COLUMN}", "category")
    user.select("Type of zone", "category")
    user.press("Start the run")
    assert "required" in get_refusal(user, "Target")
    user.select("Target", TARGET)
    user.press("Start the run", count=2)
    user.wait_for_text("#state", "succeeded")
    check_page(user)

    [run] = api.get("/v1/runs", params={"name": file.name}).json()["items"]
    assert (run["spec"]["target"], run["spec"]["exclude"]) == (TARGET, ["b"])
    assert (len(run["spec"]["studies"]) == 1) == is_quick
    columns = api.get_json(f"/v1/datasets/{run['spec']['dataset']}")["columns"]
    assert {"name": "zone", "type": "category", "missing": 0} in columns
    leader = api.get_json(f"/v1/runs/{run['id']}/digest")["leaders"][0]
    user.wait_for_text(".leader", leader["label"])
    return run


def evaluate_once(user, api, run):
    path, driver = f"/v1/runs/{run['id']}", user.driver
    test_row_count = api.get_json(f"{path}/results")["split"]["test"]
    assert f"opens the {test_row_count} sealed test rows" in user.get_text("#test")
    first_tab = driver.current_window_handle
    # Unlike a tab in the background, a second window is not updated when it gets the focus.
    driver.switch_to.new_window("window")
    user.open_path(f"/runs/{run['id']}")
    user.press("Spend one look", count=2)
    user.wait_for_text("#test", "has had its one test evaluation")
    driver.close()
    driver.switch_to.window(first_tab)
    user.press("Spend one look")
    accuracy = api.get_json(f"{path}/test-evaluation")["rows"][0]["test_accuracy"]
    user.wait_for_text("#test", f"accuracy {accuracy:.1%}")
    assert not driver.find_elements(By.CLASS_NAME, "error")
    assert len(api.get_json(f"/v1/datasets/{run['spec']['dataset']}/ledger")["looks"]) == 1


def download_results(user, api, run, frame, tmp_path):
    new_rows, file = frame.drop(columns=TARGET).head(7), tmp_path / "new.csv"
    new_rows.drop(columns="a").to_csv(incomplete_file := tmp_path / "incomplete.csv", index=False)
    user.choose_files("Drop a file of new rows", incomplete_file)
    user.press("Download predictions")
    assert "'a'" in get_refusal(user, "Drop a file of new rows")
    new_rows.assign(zone=99).to_csv(file, index=False)
    user.choose_files("Drop a file of new rows", file)
    user.press("Download predictions")
    predictions = pd.read_csv(io.BytesIO(user.take_download("new-predictions.csv")))
    assert "zone" in user.get_text("#prediction-result .notice")
    check_page(user)

    user.press("Download the model")
    (model_file := tmp_path / "model").write_bytes(user.take_download("*.safetensors"))
    with pytest.warns(UserWarning, match="zone"):
        assert predictions.prediction.tolist() == list(load_model(model_file).predict(file))
    user.press("Download the report")
    assert run["id"].encode() in user.take_download("*.html")
    user.press("Read the report")
    user.wait_for_text("#ranking", "best model")
    assert TARGET in user.get_text("#verdict")
    check_page(user)
    user.press("Test and predict")
    user.wait_for_text("#state", "succeeded")


def cancel_and_resume(user, api, run, file):
    # The long fit waits for the best model, so it cannot occupy the only worker first.
    studies = [
        {"kind": "train", "model": LONG_RUNNING_MODEL | {"epochs": 1}},
        {"kind": "sweep", "model": "best", "grid": {"epochs": [LONG_RUNNING_MODEL["epochs"]]}},
    ]
    spec = {"dataset": run["spec"]["dataset"], "target": TARGET, "studies": studies}
    path = api.start(spec | {"name": f"slow {MARKUP}"})
    try:
        user.press("Runs")
        user.fill("Name, file or target", file.name.upper())
        user.press("Find runs")
        user.wait_until(lambda: "name=" in user.driver.current_url)
        assert len(user.driver.find_elements(By.CSS_SELECTOR, "tbody tr")) == 2
        check_page(user)
        user.press(f"slow {MARKUP}")
        user.wait_for_text(".leader", "Best model so far")
        for button, expected_states in (
            ("Cancel the run", ["cancelled"]),
            ("Resume the run", ["queued", "running"]),
        ):
            user.press(button)
            user.wait_until(lambda states=expected_states: user.get_text("#state") in states)
            assert api.get_json(path)["state"] in expected_states
            check_page(user)
    finally:
        api.post(f"{path}/cancel")
    user.wait_for_text("#state", "cancelled")


def test_image_job_with_dropped_file(get_driver, api, tmp_path):
    user = MouseUser(get_driver("chromium"), api.base_url, PHONE_WIDTH)
    images = make_class_files(3, prefix="test/") | make_class_files(
        20, prefix="train/", first_seed=9
    )
    user.open_path("/")
    user.drop_file("photographs.zip", encode_zip(images))
    user.wait_for_text("h1", "photographs.zip")
    assert "test/" not in user.get_text("#preview")
    assert user.driver.execute_script("return document.querySelector('td img').naturalWidth") == 96
    assert "The target is label" in user.get_text("#run-options")
    check_page(user)
    user.press("Quick")
    user.press("Start the run")
    user.press("Spend one look")
    paths = [tmp_path / "first.png", tmp_path / "second.png"]
    for path, name in zip(paths, ["test/red/red0.png", "test/green/green0.png"], strict=True):
        path.write_bytes(images[name])
    user.choose_files("Drop new images", *paths)
    user.press("Download predictions")
    predictions = pd.read_csv(io.BytesIO(user.take_download("predictions.csv")))
    assert predictions.file_name.tolist() == ["first.png", "second.png"]
    assert predictions.prediction.tolist() == ["red", "green"]


def test_leak_warning_starts_its_suggested_run(get_driver, api):
    frame = make_regression_frame(seed=181)
    frame[NOTES_COLUMN] = 100 * frame.label + frame.e
    path, _ = api.run({"dataset": api.upload(frame), "target": "label", "studies": BASELINES})
    user = KeyboardUser(get_driver("firefox"), api.base_url, PHONE_WIDTH)
    user.open_path(path.removeprefix("/v1"))
    assert NOTES_COLUMN in user.get_text("#verdict .notice")
    check_page(user)
    user.press("Run with this change", count=2)
    user.wait_until(lambda: not user.driver.current_url.endswith(path.removeprefix("/v1")))
    user.wait_for_text("#state", "succeeded")
    assert not user.get_text("#suggestions")
    dataset_id = api.get_json(path)["spec"]["dataset"]
    runs = api.get_json("/v1/runs")["items"]
    specs = [run["spec"] for run in runs if run["spec"]["dataset"] == dataset_id]
    assert [NOTES_COLUMN in spec["exclude"] for spec in specs] == [True, False]
    assert specs[0]["studies"] == specs[1]["studies"]


def test_shared_job_with_hidden_scores_and_external_model(get_driver, multi_user_service):
    admin, api = multi_user_service.admin, multi_user_service.create_user("competitor")
    file = {"file": ("exam.csv", make_frame(180).to_csv(index=False))}
    dataset_id = admin.post("/v1/datasets", files=file).json()["id"]
    terms = {"target": TARGET, "users": ["competitor"], "max_looks": 2}
    terms |= {"hide_test_scores": True, "test_features": True}
    admin.put(f"/v1/datasets/{dataset_id}/share", json=terms).raise_for_status()
    user = MouseUser(get_driver("chromium"), api.base_url, DESKTOP_WIDTH)
    user.open_path("/sign-in")
    sign_in(user, api.token)
    user.press("exam.csv")
    user.wait_for_text("#run-options", f"The target is {TARGET}")
    assert not user.driver.find_elements(By.ID, "preview")
    user.press("Quick")
    storage = user.driver.execute_script(
        "const old = {...localStorage}; localStorage.clear(); return old"
    )
    user.press("Start the run")
    user.wait_for_text(".error", "You are not signed in")
    user.driver.execute_script("Object.assign(localStorage, arguments[0])", storage)
    user.press("Start the run")
    user.wait_for_text("#test", "limited to 2 looks, of which you have spent 0")
    user.press("Spend one look")
    user.wait_for_text("#test", "hidden until")
    assert "%" not in user.get_text("#test")
    user.find_control("Download the model")

    path, _ = api.run({"dataset": dataset_id, "studies": BASELINES})
    rows = pd.DataFrame(api.get_json(f"{path}/unlabelled-rows"))
    file = {"file": rows[["row_key"]].assign(prediction="class 1").to_csv(index=False).encode()}
    api.evaluate(path, models=[api.post(f"{path}/models", files=file).json()["id"]])
    user.open_path(path.removeprefix("/v1"))
    assert "outside the service" in user.get_text("#prediction")
    assert "model" not in user.get_text("#downloads")
    user.press("Sign out")
    user.find_control("Token")
