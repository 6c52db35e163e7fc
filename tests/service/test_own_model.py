"""A user's own estimator, fitted by the client for a real service."""

import datetime
import importlib
import operator
import os
import re
import subprocess
import threading
import traceback
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, f1_score, log_loss, mean_squared_error, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    StandardScaler,
)
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from heldout import Client, Refused, RunFailed, ServiceError
from heldout.external.fingerprints import compute_fingerprint
from tests.support import (
    HELDOUT,
    build_environment,
    make_classification_frame,
    make_regression_frame,
)

TRAIN = [{"kind": "train"}]
BY_COLUMN = {"split": {"column": "part"}}


@pytest.fixture
def client(api):
    with Client(str(api.base_url)) as client:
        yield client


class RecordingClassifier(ClassifierMixin, BaseEstimator):
    """Records its inputs, and raises `errors[n]` in the n-th fit. It requires n_jobs=1."""

    training_frames, predicted_frames, errors = [], [], {}

    def fit(self, frame, labels):
        self.training_frames.append(frame)
        if error := self.errors.get(len(self.training_frames)):
            raise error
        self.model_ = LogisticRegression().fit(frame[["a"]], labels)
        self.classes_ = self.model_.classes_
        return self

    def predict(self, frame):
        return self.model_.predict(frame[["a"]])

    def predict_proba(self, frame):
        self.predicted_frames.append(frame)
        return self.model_.predict_proba(frame[["a"]])


@pytest.fixture
def recorder():
    for name in "training_frames", "predicted_frames", "errors":
        getattr(RecordingClassifier, name).clear()
    return RecordingClassifier()


def add_parts(frame):
    parts = np.random.default_rng(0).choice(["train"] * 3 + ["validation", "test"], len(frame))
    return frame.assign(part=parts)


def make_mixed_frame(seed, classes=2):
    generator, frame = np.random.default_rng(seed), make_classification_frame(300, classes, seed)
    words = [f"word{index}" for index in range(60)]
    return add_parts(
        frame.assign(
            b=frame.b.mask(frame.index % 11 == 0),
            c=frame.c.astype("float32"),
            visits=generator.integers(9, size=300),
            city=generator.choice(["Oslo", "Rome", "Bern"], 300),
            shop=pd.Series(generator.choice(["x", "y"], 300), dtype=object),
            size=pd.Categorical(generator.choice([*"SML"], 300), [*"SML"], ordered=True),
            floor=pd.Categorical(generator.integers(4, size=300)),
            is_member=generator.random(300) < 0.5,
            note=[
                " ".join([label[-1] * 3, *generator.choice(words, 9)]) if row % 13 else ""
                for row, label in enumerate(frame.label)
            ],
        )
    )


def fit_by_hand(estimator, frame, parts=("train",), **keywords):
    """Return the fitted estimator, and the test rows' features and labels."""
    features, is_train = frame.drop(columns=["label", "part"]), frame.part.isin(parts)
    estimator = clone(estimator).fit(features[is_train], frame.label[is_train], **keywords)
    return estimator, features[frame.part == "test"], frame.label[frame.part == "test"]


def get_test_row(run, **request):
    return run.evaluate(**request).answer["rows"][0]


def test_pipeline_gets_the_test_score_of_fitting_by_hand_and_stays_in_the_client(client):
    frame = make_mixed_frame(seed=201)
    pipeline = make_pipeline(
        make_column_transformer(
            (make_pipeline(SimpleImputer(), StandardScaler()), ["a", "b", "c", "visits"]),
            (OneHotEncoder(), ["city", "shop", "floor", "is_member"]),
            (FunctionTransformer(lambda sizes: sizes.apply(lambda c: c.cat.codes)), ["size"]),
            (TfidfVectorizer(), "note"),
        ),
        LogisticRegression(alpha=3.0),
    )
    run = client.run(frame, "label", model=pipeline, studies=TRAIN, n_jobs=2, **BY_COLUMN)
    row = get_test_row(run)

    fitted, features, labels = fit_by_hand(pipeline, frame)
    assert (row["family"], row["made_outside"]) == ("external", True)
    assert row["test_loss"] == pytest.approx(log_loss(labels, fitted.predict_proba(features)))
    assert row["test_accuracy"] == pytest.approx(fitted.score(features, labels))
    assert run.get_estimator()[-1].coef_ == pytest.approx(fitted[-1].coef_)
    assert not hasattr(pipeline[-1], "coef_")
    with pytest.raises(Refused, match="fitted outside the service"):
        run.predict(features)


def test_estimator_gets_own_dtypes_training_rows_in_file_order_and_shuffled_test_rows(
    client, recorder
):
    frame = make_mixed_frame(seed=202)
    client.run(frame, "label", model=recorder, studies=TRAIN, n_jobs=1, **BY_COLUMN)
    train, test = (
        frame[frame.part == part].drop(columns=["label", "part"]).reset_index(drop=True)
        for part in ("train", "test")
    )
    [training_frame], test_frame = recorder.training_frames, recorder.predicted_frames[-1]
    pd.testing.assert_frame_equal(training_frame, train)
    assert list(test_frame.a) != list(test.a)
    pd.testing.assert_frame_equal(
        *(rows.sort_values("a", ignore_index=True) for rows in (test_frame, test))
    )


@pytest.mark.parametrize("has_test_table", [False, True])
def test_estimator_gets_the_cells_labels_and_constant_columns_of_the_data_frame(
    client, recorder, has_test_table
):
    generator, frame = np.random.default_rng(0), make_classification_frame(300, seed=213)
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.permutation(300), "D"))

    def draw(*values):
        return pd.Series([values[index] for index in generator.integers(len(values), size=300)])

    frame = frame.rename(columns={"b": 7, "c": " padded"}).assign(
        d=frame.d.mask(frame.index % 9 == 0, -999),
        e=frame.e.mask(frame.index % 9 == 1, np.inf),
        job=draw("clerk", "Clerk ", "smith", "?", "", None),
        flag=draw("True", "False"),
        answer=draw(True, False, None),
        rate=draw("5%", "12%", "30%"),
        day_text=days.dt.strftime("%Y-%m-%d"),
        day=days.dt.date,
        duration=pd.to_timedelta(generator.integers(1, 99, 300), "s"),
        band=pd.cut(generator.normal(size=300), [-9, -1, 2, 10, 11]),
        grade=pd.Categorical(draw("b", "c"), [*"abc"]),
        constant="x",
        empty=np.nan,
        w=generator.integers(3, size=300),
    )
    is_test = frame.index % 4 == 0
    table, split = frame.assign(part=np.where(is_test, "test", "train")), {"column": "part"}
    if has_test_table:
        table, split = frame[~is_test], {"test_dataset": frame[is_test]}
    fields = {"split": split | {"validation": 0.2}, "weight": "w", "studies": TRAIN, "n_jobs": 1}
    client.run(table, "label", model=recorder, **fields)

    expected = frame[frame.w > 0].drop(columns=["label", "w"]).sort_values("a", ignore_index=True)
    expected["band"] = expected.band.cat.rename_categories(str)
    actual = pd.concat(recorder.predicted_frames).sort_values("a", ignore_index=True)
    pd.testing.assert_frame_equal(actual, expected)


def test_edited_module_reaches_the_processes_of_the_next_run(client, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    frame, losses = make_regression_frame(seed=214), []
    for value in 1, 1000:
        (tmp_path / "edited.py").write_text(
            "class Constant:\n"
            "    def fit(self, frame, labels): pass\n"
            f"    def predict(self, frame): return [{value}] * len(frame)\n"
        )
        model = importlib.reload(importlib.import_module("edited")).Constant()
        run = client.run(frame, "label", model=model, studies=TRAIN, n_jobs=2)
        losses.append(run.table("train").validation_loss[0])
    assert losses[0] != losses[1]


def make_class(width):
    class Network:
        def get_width(self):
            return width

    return Network


def test_fingerprints_are_equal_for_copies_and_differ_for_other_values():
    import torch

    def make_values():
        return [
            *(make(1, 2) for make in (complex, Fraction, operator.itemgetter, datetime.time)),
            *(make(1, 3) for make in (complex, Fraction, operator.itemgetter, datetime.time)),
            *(make(text) for make in (Path, re.compile, Decimal) for text in "12"),
            *(torch.tensor([1.0, weight]) for weight in (1, 5)),
            *(pd.Series([1.0, weight]) for weight in (1, 5)),
            *map(np.random.default_rng, (1, 2)),
            *map(make_class, (1, 2)),
            *(type("Network", (), {"__module__": name})() for name in ("first", "second")),
            threading.Lock(),
            make_pipeline(FunctionTransformer(np.log1p), Ridge()),
            make_pipeline(FunctionTransformer(np.sqrt), Ridge()),
        ]

    fingerprints = [*map(compute_fingerprint, make_values())]
    assert fingerprints == [*map(compute_fingerprint, make_values())]
    assert len(set(fingerprints)) == len(fingerprints)


def make_xgboost():
    from xgboost import XGBClassifier

    return XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1)


def make_catboost():
    from catboost import CatBoostClassifier

    options = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    return CatBoostClassifier(iterations=5, cat_features=["floor", "size"], **options)


@pytest.mark.parametrize("make_estimator", [make_xgboost, make_catboost])
def test_boosting_libraries_get_the_test_score_of_fitting_by_hand(client, make_estimator):
    frame = make_mixed_frame(203, classes=3)[["a", "b", "visits", "floor", "size", "label", "part"]]
    studies = [*TRAIN, {"kind": "sweep", "grid": {"max_depth": [1, 2]}}]
    run = client.run(frame, "label", model=make_estimator(), studies=studies, n_jobs=1, **BY_COLUMN)

    coded = frame.assign(label=frame.label.str[-1].astype(int))
    features, is_train = coded.drop(columns=["label", "part"]), coded.part == "train"
    fitted = make_estimator().fit(features[is_train], coded.label[is_train])
    test = coded[coded.part == "test"]
    expected = log_loss(test.label, fitted.predict_proba(features.loc[test.index]))
    assert get_test_row(run)["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert run.table("sweep").train_loss.is_monotonic_decreasing


def test_skorch_network_is_repeatable_and_learns(client):
    from skorch import NeuralNetClassifier
    from torch import nn

    network = NeuralNetClassifier(
        nn.Linear,
        module__in_features=5,
        module__out_features=3,
        criterion=nn.CrossEntropyLoss,
        lr=0.3,
        max_epochs=15,
        train_split=None,
        verbose=0,
    )
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame.to_numpy("float32")), network)
    frame, studies = make_classification_frame(seed=204), [{"kind": "train", "seeds": 2}]
    first, second = (
        client.run(frame, "label", model=pipeline, studies=studies, n_jobs=1).table("train").iloc[0]
        for _ in range(2)
    )
    assert first.validation_loss == second.validation_loss < np.log(3)
    assert first.validation_loss_std > 0


def test_row_weights_reach_the_estimator_and_a_refit_trains_on_validation_rows(client):
    frame = add_parts(make_regression_frame(seed=205))
    weights = pd.Series(np.random.default_rng(0).integers(1, 9, len(frame)))
    pipeline = make_pipeline(StandardScaler(), Ridge(alpha=200))
    fields = {"weight": "w", "studies": TRAIN, "n_jobs": 1} | BY_COLUMN
    run = client.run(frame.assign(w=weights), "label", model=pipeline, **fields)

    fitted, features, labels = fit_by_hand(
        pipeline, frame, ["train", "validation"], ridge__sample_weight=weights[frame.part != "test"]
    )
    expected = mean_squared_error(
        labels, fitted.predict(features), sample_weight=weights[labels.index]
    )
    assert get_test_row(run, refit=True)["test_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("classes", [2, 4])
def test_classifier_without_probabilities_is_judged_by_its_decisions(client, classes):
    frame = add_parts(make_classification_frame(classes=classes, seed=206))
    run = client.run(frame, "label", model=SVC(), studies=TRAIN, n_jobs=1, **BY_COLUMN)
    row, (fitted, features, labels) = get_test_row(run), fit_by_hand(SVC(), frame)
    assert run.status()["spec"]["metric"] == "accuracy"
    assert "no_probabilities" in set(run.findings().code)
    assert row["test_accuracy"] == pytest.approx(accuracy_score(labels, fitted.predict(features)))
    if classes == 2:
        expected = roc_auc_score(labels, fitted.decision_function(features))
        assert row["test_roc_auc"] == pytest.approx(expected)


def test_rare_class_is_scored_on_the_decisions_of_predict_unless_a_threshold_is_given(client):
    frame = add_parts(make_classification_frame(600, 5, seed=215))
    frame["label"] = frame.label == frame.label.min()
    fields = {"model": LogisticRegression(), "n_jobs": 1} | BY_COLUMN
    run, tuned_run = (client.run(frame, "label", studies=TRAIN, **fields) for _ in range(2))
    fitted, features, labels = fit_by_hand(LogisticRegression(), frame)
    assert "rare_positives" in set(run.findings().code)
    assert get_test_row(run)["test_f1"] == pytest.approx(f1_score(labels, fitted.predict(features)))
    assert get_test_row(tuned_run, threshold={"best": "f1"})["threshold"] != 0.5


def test_grid_takes_arrays_and_objects_and_comparison_takes_estimators(client):
    frame = add_parts(make_classification_frame(seed=207))
    pipeline = make_pipeline(StandardScaler(), KNeighborsClassifier())
    grid = {
        "standardscaler": [MinMaxScaler(), "passthrough"],
        "kneighborsclassifier__n_neighbors": np.array([3, 30]),
    }
    models = {"mine": LogisticRegression(), "linear": {"family": "linear"}}
    studies = [
        {"kind": "sweep", "model": pipeline, "grid": grid},
        {"kind": "compare", "models": models, "folds": 3},
        {"kind": "leakage", "model": pipeline, "folds": 2, "repeats": 1},
    ]
    run = client.run(frame, "label", studies=studies, n_jobs=1, **BY_COLUMN)

    row, validation = run.table("sweep").iloc[1], frame[frame.part == "validation"]
    fitted, *_ = fit_by_hand(make_pipeline(MinMaxScaler(), KNeighborsClassifier(30)), frame)
    assert (row.standardscaler, row.kneighborsclassifier__n_neighbors) == ("MinMaxScaler()", 30)
    assert row.validation_accuracy == fitted.score(validation[[*"abcde"]], validation.label)
    assert list(run.table("compare").family) == ["external", "linear"]
    assert set(run.table("leakage").query("applies").mistake) <= {"test_set_reuse"}
    with pytest.raises(ValueError, match="Invalid parameter 'neighbors'"):
        client.run(frame, "label", studies=[studies[0] | {"grid": {"neighbors": [1]}}], n_jobs=1)


@pytest.mark.parametrize("resampling", ["bootstrap", "fresh"])
def test_least_squares_has_the_same_explanation_and_decomposition_as_the_built_in_model(
    client, resampling
):
    studies = [{"kind": "bias_variance", "repeats": 4, "resampling": resampling}]
    studies += [{"kind": "explain"}] if resampling == "bootstrap" else []
    own, built_in = (
        client.run(
            "synthetic-linear", studies=[study | {"model": model} for study in studies], n_jobs=1
        )
        for model in (LinearRegression(), {"family": "linear", "penalty": "none"})
    )
    for name in "bias2", "variance":
        actual, expected = (run.summary("bias_variance")["best"][name] for run in (own, built_in))
        assert actual == pytest.approx(expected, rel=1e-4)
    if resampling == "bootstrap":
        actual, expected = (
            {
                row["column"]: row["importance"]
                for row in run.summary("explain")["feature_importances"]
            }
            for run in (own, built_in)
        )
        assert actual == pytest.approx(expected, rel=0.25, abs=0.02)


def test_fully_grown_tree_has_high_variance_and_is_the_champion_although_it_is_worse(client):
    frame, tree = (
        make_classification_frame(400, 2, seed=208),
        DecisionTreeClassifier(random_state=0),
    )
    studies = [
        {"kind": "diagnosis"},
        {"kind": "gap"},
        {"kind": "search", "families": ["linear"]},
    ]
    run = client.run(frame, "label", model=tree, studies=studies, n_jobs=1)
    diagnosis, gap = run.summary("diagnosis"), run.summary("gap")["gap"]
    remedy = next(row for row in diagnosis["remedies"] if row["action"].startswith("set "))

    assert diagnosis["diagnosis"] == "high_variance"
    assert 0 < gap["gain_low"] < gap["gain"] < gap["gain_high"]
    assert run.verdict().startswith("Your model is DecisionTreeClassifier")
    assert "the search's winner" in run.verdict()
    assert "better than yours" in run.verdict()
    [ranking] = [section for section in run.digest()["outline"] if section["id"] == "ranking"]
    assert ranking["tables"][0]["rows"][ranking["tables"][0]["best"]][0]["text"] == "3. external"
    evaluation = run.evaluate()
    assert evaluation.champion.id == diagnosis["refit"]["model_id"]
    assert "On the test rows, the search's winner" in run.verdict()
    changed_model = remedy["spec"]["studies"][0]["model"]
    follow_up = client.run(
        remedy["spec"], studies=[{"kind": "train", "model": changed_model}], n_jobs=1
    )
    assert follow_up.table("train").train_loss[0] > 0.01


def test_ranking_without_a_gap_study_puts_a_worse_estimator_second(client):
    studies = [*TRAIN, {"kind": "train", "name": "linear", "model": {"family": "linear"}}]
    frame, tree = make_classification_frame(seed=216), DecisionTreeClassifier(random_state=0)
    run = client.run(frame, "label", model=tree, studies=studies, n_jobs=1)
    [ranking] = [section for section in run.digest()["outline"] if section["id"] == "ranking"]
    families = [row[0]["text"] for row in ranking["tables"][0]["rows"]]
    assert families == ["1. linear models", "2. external", "baseline"]


def test_exception_has_its_traceback_spends_no_look_and_the_run_resumes(client, api, recorder):
    recorder.errors[3] = ZeroDivisionError("third fit")
    dataset = client.upload(make_classification_frame(seed=209))["id"]
    studies = [{"kind": "learning_curve", "model": recorder, "sizes": [20, 40, 80, "all"]}]
    run = client.run(dataset, "label", studies=studies, n_jobs=1, wait=False)
    with pytest.raises(ZeroDivisionError, match="third fit") as raised:
        run.wait()
    assert "raise error" in "".join(traceback.format_exception(raised.value))
    with pytest.raises(RunFailed, match="RecordingClassifier raised ZeroDivisionError"):
        run.wait()
    assert not client.ledger(dataset)["looks"]

    with Client(str(api.base_url)) as new_client:
        with pytest.raises(ServiceError, match="fits RecordingClassifier"):
            new_client.get_run(run.id).resume(LogisticRegression())
        new_client.get_run(run.id).resume(RecordingClassifier(), n_jobs=1).wait()
    assert [len(frame) for frame in recorder.training_frames[1:]] == [80, 40, 40, 20]


def test_interrupt_names_the_run_which_goes_on_from_its_finished_fits(client, recorder):
    recorder.errors[2] = KeyboardInterrupt()
    studies = [{"kind": "learning_curve", "sizes": [20, 40, 80]}]
    frame = make_classification_frame(seed=210)
    with pytest.raises(KeyboardInterrupt) as raised:
        client.run(frame, "label", model=recorder, studies=studies, name="interrupted", n_jobs=1)
    [run_id] = client.runs(name="interrupted").id
    assert f'get_run("{run_id}").resume(model=...)' in raised.value.__notes__[0]
    client.get_run(run_id).resume(recorder, n_jobs=1).wait()
    assert [len(frame) for frame in recorder.training_frames] == [80, 40, 40, 20]


def test_failure_on_a_small_subset_is_a_warning_and_in_a_process_keeps_its_traceback(client):
    frame = make_classification_frame(seed=211)
    studies = [{"kind": "learning_curve", "sizes": [20, "all"]}]
    with pytest.warns(UserWarning, match=r"(?s)1 fit of .* in kneighbors.*n_neighbors = 30"):
        run = client.run(
            frame,
            "label",
            model=KNeighborsClassifier(30, algorithm="kd_tree", p=3),
            studies=studies,
            n_jobs=2,
        )
    assert list(run.table("learning_curve").state) == ["failed", "fitted"]


def test_estimator_must_suit_the_task_and_be_an_instance(client):
    frame = make_regression_frame(seed=212)
    with pytest.raises(Refused, match="for regression, but task='classification'"):
        client.run("iris", model=RandomForestRegressor(), task="classification", n_jobs=1)
    with pytest.raises(ServiceError, match=r"Pass Ridge\(\)"):
        client.run(frame, "label", model=Ridge)


def test_command_imports_the_estimator_from_the_working_directory(api, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from sklearn.naive_bayes import GaussianNB\nclass Mine(GaussianNB): pass\n"
    )
    for name in "queue", "random", "select":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadows the standard library')")
    command = [HELDOUT, "run", "iris", "--model", "mine:Mine", "--jobs", "2", "--test"]
    command += ["--set", 'studies=[{"kind": "train"}]', "--url", str(api.base_url)]
    environment = build_environment(tmp_path)
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == os.EX_OK, process.stderr
    assert "test rows, Mine predicts" in " ".join(process.stdout.split())
