import base64
import re
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from heldout_api.pages.figures import load_figures
from heldout_core.errors import InvalidInput
from heldout_core.report.sections import build_digest
from heldout_core.report.verdict import SENTENCE_BOUNDARY
from heldout_core.services.shared_runs import SHARED_SPLIT
from heldout_core.studies.diagnosis.study import Diagnosis
from heldout_core.studies.learning_curve import FORECAST_LABEL
from tests.in_process import InProcessRun
from tests.support import make_classification_frame, make_regression_frame

LINEAR = {"family": "linear"}
TRAIN = {"kind": "train", "model": LINEAR}
BEST = {"kind": "diagnosis", "model": "best"}
NUMBER = re.compile(r"-?\d(?:[\d,]*\d)?(?:\.\d+)?%?")


def check_verdict(digest):
    """Check the rules that hold for every verdict, and return its texts by topic."""
    text = " ".join(statement.text for statement in digest.verdict)
    assert len(SENTENCE_BOUNDARY.split(text)) <= 6
    assert digest.leaders[0].label in text
    grids = [
        *digest.verdict_tables,
        *(grid for section in digest.studies for grid in section.tables),
    ]
    cells = [cell for grid in grids for row in grid.rows for cell in row]
    table_text = " ".join(f"{cell.text} {cell.interval}" for cell in cells)
    assert set(NUMBER.findall(text)) <= set(NUMBER.findall(table_text))
    return {statement.topic: statement.text for statement in digest.verdict}


def test_verdict_leads_with_test_score_and_says_whether_recall_goal_was_met(backend):
    frame = make_classification_frame(400, classes=2)
    studies = [{"kind": "search", "families": ["linear"]}, BEST]
    names = {"classes": {"class 1": "ill"}}
    run = InProcessRun.from_frame(
        backend, frame, studies=studies, positive="class 1", display_names=names
    )
    assert list(check_verdict(run.load_digest())) == ["best", "trust", "diagnosis", "test"]
    champion, *_, baseline = run.evaluate(threshold={"recall": 0.9})["rows"]
    texts = check_verdict(run.load_digest())
    assert list(texts) == ["test", "best", "threshold", "trust", "diagnosis"]
    assert f"recall {champion['test_recall']:.1%} (" in texts["test"]
    assert ("met that goal" in texts["threshold"]) == (champion["test_recall"] >= 0.9)
    assert baseline["test_roc_auc_low"] == baseline["test_roc_auc_high"] == 0.5
    table = run.load_digest().test.tables[0]
    assert table.rows[-1][table.headers.index("test ROC AUC")].interval is None


def test_verdict_speaks_in_target_units_and_blames_one_outlying_test_row(backend):
    frame = make_regression_frame(400).assign(part=["train"] * 300 + ["test"] * 100)
    frame["label"] = 10_000 * (frame.label + frame.d * frame.e)
    frame.loc[399, "label"] = 2_000_000
    studies = [TRAIN, {"kind": "learning_curve", "model": LINEAR}, BEST]
    run = InProcessRun.from_frame(backend, frame, split={"column": "part"}, studies=studies)
    digest, remedy = run.load_digest(), run.load_summary().remedies[0]
    assert f"to {remedy.validation_loss**0.5:,.0f} (" in check_verdict(digest)["diagnosis"]
    assert digest.studies[1].texts == ["This model's forecast for more rows is in its diagnosis."]
    [figure] = load_figures(backend.files, run.id, digest.studies[1])
    svg = base64.b64decode(figure.source.partition(",")[2]).decode()
    assert "training rows" in svg
    assert FORECAST_LABEL not in svg
    assert (
        FORECAST_LABEL in backend.files.load_artifact(run.id, "learning_curve.curve.svg").decode()
    )
    evaluation = run.evaluate()
    outliers, loss = evaluation["outliers"], evaluation["rows"][0]["test_loss"]
    assert outliers["loss_share"] == pytest.approx(1 - 0.99 * outliers["test_loss"] / loss)
    assert "because 1 test row causes" in check_verdict(run.load_digest())["best"]


def test_verdict_explains_a_shift_in_the_test_rows(backend):
    frame = make_regression_frame(600).assign(part=["train"] * 400 + ["test"] * 200)
    frame["label"] += np.where(frame.part == "test", 4, 0)
    run = InProcessRun.from_frame(backend, frame, split={"column": "part"}, studies=[TRAIN])
    run.evaluate()
    assert "'label' is distributed differently" in check_verdict(run.load_digest())["best"]


def test_skipped_diagnosis_is_reported_with_its_reason(backend, monkeypatch):
    monkeypatch.setattr(Diagnosis, "plan", Mock(side_effect=InvalidInput("Too many fits.")))
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=[TRAIN, BEST])
    digest = run.load_digest()
    assert "'diagnosis' was skipped" in check_verdict(digest)["diagnosis"]
    assert digest.studies[1].done
    assert "Too many fits." in digest.studies[1].texts[0]


def test_verdict_distinguishes_tested_model_from_diagnosed_best_model(backend):
    weak = {"kind": "train", "name": "weak", "model": LINEAR | {"C": 1e-6}}
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=[TRAIN, weak, BEST])
    run.evaluate(models=[run.load_summary("weak").best.model_id])
    text = run.load_digest().verdict[-1].text
    assert text.startswith("The study 'diagnosis' is not about the tested model")
    assert "`best`" not in text


def test_more_data_spec_runs_without_validation_rows(backend):
    studies = [{"kind": "diagnosis", "folds": 2}]
    frame = make_regression_frame()
    run = InProcessRun.from_frame(backend, frame, split={"validation": 0}, studies=studies)
    summary = run.load_summary()
    [spec] = [
        remedy.spec
        for remedy in (*summary.remedies, *summary.rejected_remedies)
        if remedy.remedy == "more_data"
    ]
    assert InProcessRun(backend, spec).load_summary("learning_curve").refit


def test_verdict_mentions_checks_that_a_shared_split_omits(backend):
    inputs = InProcessRun.from_frame(
        backend, make_regression_frame(), studies=[TRAIN]
    ).load_inputs()
    preparation = inputs.preparation | {"findings": [SHARED_SPLIT.model_dump()]}
    digest = build_digest(replace(inputs, preparation=preparation), [])
    assert "omits the checks" in check_verdict(digest)["trust"]


def test_verdict_uses_names_of_compared_models(backend):
    models = {"strict": LINEAR | {"C": 1e-6}, "lenient": LINEAR}
    studies = [{"kind": "compare", "models": models}]
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=studies)
    assert check_verdict(run.load_digest())["best"].startswith("The best model is 'lenient'")


def test_verdict_names_swept_settings_that_the_label_omits(backend):
    model = {"family": "boosted_trees", "rounds": 5}
    studies = [{"kind": "sweep", "model": model, "grid": {"learning_rate": [0.001, 0.3]}}]
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=studies)
    assert "31 leaves, learning_rate=0.3:" in check_verdict(run.load_digest())["best"]


def test_verdict_of_teaching_studies_leads_with_their_result(backend):
    studies = [{"kind": "bias_variance", "repeats": 3}]
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=studies)
    first, last = run.load_digest().verdict
    assert (first.topic, last.topic) == ("result", "test")
    assert run.load_summary("bias_variance").text.startswith(first.text)
