"""A class competition with an instructor and three students, over HTTP alone."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss, recall_score

from tests.access.multi_user_service import LINEAR_STUDIES, run_and_evaluate
from tests.access.test_shared_ledgers import upload_and_share
from tests.support import make_classification_frame

FEATURES = list("abcde")


def read_csv(response):
    return pd.read_csv(io.BytesIO(response.raise_for_status().content))


def make_competition_frame(seed):
    """`label` is linear in the features, and a quarter of the rows have 'yes'."""
    frame = make_classification_frame(600, seed=seed).round(5)
    scores = frame.a - frame.b + np.random.default_rng(seed).normal(size=600)
    frame["label"] = np.where(scores > scores.quantile(0.75), "yes", "no")
    return frame.assign(part=["train"] * 300 + ["validation"] * 100 + ["test"] * 200)


def enter_predictions(student, dataset, predict):
    """Enter `predict(training, unlabelled)`. Returns the run's path and the entered rows."""
    path, _ = student.run({"dataset": dataset, "studies": LINEAR_STUDIES})
    training, unlabelled = (
        read_csv(student.get(f"{path}/{table}-rows?format=csv"))
        for table in ("training", "unlabelled")
    )
    assert (list(training), list(unlabelled)) == ([*FEATURES, "label"], ["row_key", *FEATURES])
    entry = unlabelled.assign(probability_yes=predict(training, unlabelled))
    file = {"file": ("=entry.csv", entry[["row_key", "probability_yes"]].to_csv(index=False))}
    model_id = student.post(f"{path}/models", files=file).raise_for_status().json()["id"]
    assert student.evaluate(path, models=[model_id])["rows"] == []
    return path, entry


def predict_by_regression(training, unlabelled):
    estimator = LogisticRegression().fit(training[FEATURES], training.label)
    return estimator.predict_proba(unlabelled[FEATURES])[:, 1]


def predict_at_random(_, unlabelled):
    return np.random.default_rng(0).uniform(0.05, 0.95, len(unlabelled))


def test_competition_of_three_students(multi_user_service):
    instructor, frame = multi_user_service.admin, make_competition_frame(2010)
    names = ["ada", "ben", "cyd"]
    ada, ben, cyd = map(multi_user_service.create_user, names)
    table = frame.assign(patient_id=range(5000, 5600), outcome=frame.label.str.upper())
    terms = {"split": {"column": "part"}, "users": names, "max_looks": 2}
    dataset = upload_and_share(instructor, table, hide_test_scores=True, **terms)
    share_path = f"/v1/datasets/{dataset}"

    # The features are withheld until the instructor hands them out.
    ben_path, _ = ben.run({"dataset": dataset, "features": FEATURES, "studies": LINEAR_STUDIES})
    assert ben.get(f"{ben_path}/unlabelled-rows").status_code == 403
    share = instructor.put(f"{share_path}/share", json={"test_features": True}).json()["share"]
    assert (share["released_columns"], share["hide_test_scores"]) == (FEATURES, True)

    # Ben enters one of the service's models. Cyd's latest entry counts, and not the better one.
    assert ben.evaluate(ben_path)["scores_hidden"]
    ada_path, ada_entry = enter_predictions(ada, dataset, predict_by_regression)
    enter_predictions(cyd, dataset, predict_by_regression)
    cyd_path, cyd_entry = enter_predictions(cyd, dataset, predict_at_random)
    third_path, _ = cyd.run({"dataset": dataset, "studies": LINEAR_STUDIES})
    assert cyd.post(f"{third_path}/test-evaluation").json()["type"].endswith("looks-exhausted")
    for resource in "leaderboard", "reports":
        assert ada.get(f"{share_path}/{resource}").status_code == 403

    leaderboard = instructor.get_json(f"{share_path}/leaderboard?metric=accuracy")
    rows = {row["user"]: row for row in leaderboard["rows"]}
    columns = "rank", "tied_with", "looks", "made_outside"
    assert [[rows[name][column] for column in columns] for name in names] == [
        [1, ["ben"], 1, True],
        [1, ["ada"], 1, False],
        [3, [], 2, True],
    ]
    assert (
        rows["cyd"]["difference_low"]
        < rows["cyd"]["difference"]
        < rows["cyd"]["difference_high"]
        < 0
    )
    losses = read_csv(instructor.get(f"{share_path}/leaderboard?format=csv")).set_index("user")
    for name, entry in ("ada", ada_entry), ("cyd", cyd_entry):
        test_rows = frame[400:].merge(entry, on=FEATURES)
        is_positive, probabilities = test_rows.label == "yes", test_rows.probability_yes
        assert len(test_rows) == 200
        assert rows[name]["score"] == accuracy_score(is_positive, probabilities >= 0.5)
        assert rows[name]["score_low"] < rows[name]["score"] < rows[name]["score_high"]
        assert losses.score[name] == pytest.approx(log_loss(is_positive, probabilities))
    assert losses.threshold["ada"] != rows["ada"]["threshold"] == 0.5
    assert losses.tied_with["ada"] == "ben"
    assert not losses.model.str.startswith("=").any()

    archive = zipfile.ZipFile(io.BytesIO(instructor.get(f"{share_path}/reports").content))
    paths = dict(zip(names, (ada_path, ben_path, cyd_path), strict=True))
    assert archive.namelist() == [
        f"{name}-{path.split('/')[-1]}.html" for name, path in paths.items()
    ]
    for name, file_name in zip(names, archive.namelist(), strict=True):
        page = archive.read(file_name).decode()
        assert f"<title>{name}: " in page
        assert f"{losses.score[name]:.3f}"[:-1] in page
        assert "hidden until" not in page
    full_archive = instructor.get(f"{share_path}/reports?runs=all").content
    assert len(zipfile.ZipFile(io.BytesIO(full_archive)).namelist()) == 5

    # The results and the release outlast the share and the data set.
    instructor.delete(f"{share_path}/share").raise_for_status()
    instructor.delete(share_path).raise_for_status()
    assert instructor.get_json(f"{share_path}/leaderboard?metric=accuracy") == leaderboard
    assert ada.get_json(f"{ada_path}/test-evaluation")["scores_hidden"]
    assert instructor.post(f"{share_path}/score-release").json() == {"still_hidden_from": []}
    champion = ada.get_json(f"{ada_path}/test-evaluation")["rows"][0]
    assert champion["test_loss"] == pytest.approx(losses.score["ada"])


def test_service_models_get_only_the_released_columns(multi_user_service):
    instructor, frame = multi_user_service.admin, make_competition_frame(2012)
    is_flipped = np.arange(600) % 100 == 0
    frame = frame.assign(outcome=frame.label.str.upper(), hint=(frame.label == "yes") ^ is_flipped)
    early, late = map(multi_user_service.create_user, ("early", "late"))
    dataset = upload_and_share(instructor, frame, split={"column": "part"}, users=["early", "late"])
    share_path, spec = f"/v1/datasets/{dataset}/share", {"dataset": dataset}
    run_and_evaluate(early, spec)

    instructor.put(share_path, json={"test_features": True}).raise_for_status()
    results = late.get_json(f"/v1/runs/{run_and_evaluate(late, spec)['run_id']}/results")
    assert results["features"] == FEATURES
    assert results["findings"][-1]["columns"] == ["hint", "outcome"]
    response = late.post("/v1/runs", json=spec | {"features": ["a", "Outcome"]})
    assert (response.status_code, response.json()["errors"][0]["field"]) == (403, "features")
    rows = instructor.get_json(f"/v1/datasets/{dataset}/leaderboard")["rows"]
    assert {row["user"]: row["note"] for row in rows} == {
        "early": "Uses columns that give the target away: hint.",
        "late": None,
    }

    for terms, expected_columns in [
        ({"released_columns": ["A", "hint"]}, ["a", "hint"]),
        ({"max_looks": 0, "test_features": False}, ["a", "hint"]),
        ({"released_columns": None, "test_features": True}, FEATURES),
    ]:
        share = instructor.put(share_path, json=terms).json()["share"]
        assert share["released_columns"] == expected_columns
    for name in "outcome", "label", "unknown":
        response = instructor.put(share_path, json={"released_columns": ["a", name]})
        assert f"contains {name}, but" in response.json()["detail"]


def test_entries_are_scored_on_the_same_terms(multi_user_service):
    instructor, frame = multi_user_service.admin, make_competition_frame(2011)
    frame = frame.assign(heavy=1 + np.arange(600) % 3, sparse=np.arange(600) % 3)
    specs = {
        "plain": {},
        "flipped": {"positive": "no", "threshold": {"value": 0.8}},
        "weighted": {"weight": "heavy"},
        "dropping": {"weight": "sparse"},
    }
    users = {name: multi_user_service.create_user(name) for name in (*specs, "idle")}
    dataset = upload_and_share(instructor, frame, split={"column": "part"}, users=[*users])
    expected, test_rows = {}, frame[400:]
    for name, spec in specs.items():
        ids = run_and_evaluate(users[name], {"dataset": dataset, "features": FEATURES} | spec)
        body = {"rows": test_rows[FEATURES].to_dict("records")}
        response = users[name].post(f"/v1/models/{ids['model_id']}/predictions", json=body)
        expected[name] = recall_score(
            test_rows.label, response.json()["predictions"], pos_label="yes"
        )
        if name == "plain":
            # Format 1 stored no outputs.
            run_directory = multi_user_service.home / "artifacts" / "runs" / ids["run_id"]
            (run_directory / "champion-outputs.safetensors").unlink()
    path = f"/v1/datasets/{dataset}/leaderboard"
    leaderboard = instructor.get_json(f"{path}?metric=recall")
    scores = {row["user"]: row["score"] for row in leaderboard["rows"]}
    assert leaderboard["positive"] == "yes"
    assert scores == pytest.approx(expected | {"dropping": None, "idle": None})
    assert all(row["note"] for row in leaderboard["rows"][3:])
    assert "undefined for task='classification'" in instructor.get(f"{path}?metric=mae").text
