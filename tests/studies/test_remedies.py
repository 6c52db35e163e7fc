"""What a diagnosis offers, and that its specs deliver it."""

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from sklearn.metrics import log_loss, roc_auc_score

from heldout_core.fitting.screening import drop_label_issues, find_uninformative_columns
from heldout_core.services.models import open_fit_store
from heldout_core.studies.diagnosis.study import Diagnosis
from tests.in_process import InProcessRun
from tests.support import make_classification_frame, prepare_frame

LINEAR = {"family": "linear"}
BEST = {"kind": "diagnosis", "model": "best"}
LINEAR_SEARCH = {"kind": "search", "families": ["linear"]}


def make_frame(row_count, column_count, compute_label, noise=0.3):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(row_count, column_count))).add_prefix("x")
    return frame.assign(label=compute_label(frame) + noise * generator.normal(size=row_count))


def load_held_out(run, model_id):
    fit, _ = run.load_inputs().models[model_id]
    return open_fit_store(run.backend, run.id).load_predictions(fit)


def test_ensemble_keeps_its_own_score_and_excluding_noise_columns_improves_it(backend):
    frame = make_frame(300, 40, lambda x: 2 * np.abs(x.x0) + np.sin(2 * x.x1))
    run = InProcessRun.from_frame(backend, frame, studies=[LINEAR_SEARCH, BEST])
    summary, winner = run.load_summary(), run.load_summary("search").best
    assert summary.model_id == winner.model_id == run.load_inputs().leader_ids[0]
    assert summary.validation_loss == summary.scores["validation_loss"] == winner.validation_loss
    [remedy] = (remedy for remedy in summary.remedies if remedy.remedy == "fewer_columns")
    assert len(remedy.spec["exclude"]) > 30
    assert not {"x0", "x1"} & set(remedy.spec["exclude"])
    changed_run = InProcessRun(backend, remedy.spec | {"studies": remedy.spec["studies"][:1]})
    before, after = (
        tested_run.evaluate()["rows"][0]["test_loss"] for tested_run in (run, changed_run)
    )
    assert after < 0.8 * before


@pytest.mark.parametrize(
    "studies",
    [[{"kind": "diagnosis", "model": LINEAR}], [{"kind": "train", "model": LINEAR}, BEST]],
    ids=["named", "best"],
)
def test_remedy_becomes_champion_only_through_its_spec(backend, studies):
    frame = make_frame(200, 3, lambda x: x.x0 * x.x1)
    run = InProcessRun.from_frame(backend, frame, studies=studies)
    inputs, summary = run.load_inputs(), run.load_summary()
    assert [inputs.models[key][0].model.degree for key in inputs.leader_ids] == [1]
    assert summary.diagnosis == "high_bias"
    assert all(
        remedy.gain > summary.threshold and remedy.gain_low > 0 for remedy in summary.remedies
    )
    assert summary.rejected_remedies
    changed_inputs = InProcessRun(backend, summary.remedies[0].spec).load_inputs()
    assert changed_inputs.models[changed_inputs.leader_ids[0]][0].model.degree == 2


def test_diagnosis_of_noise_is_no_signal(backend):
    frame = make_frame(200, 3, lambda x: 0)
    summary = InProcessRun.from_frame(backend, frame, studies=[LINEAR_SEARCH, BEST]).load_summary()
    assert (summary.diagnosis, summary.remedies) == ("no_signal", [])


def test_gains_are_in_the_metric_of_the_run(backend):
    frame = make_classification_frame(400, classes=2)
    studies = [{"kind": "diagnosis", "model": LINEAR, "folds": None}]
    run = InProcessRun.from_frame(backend, frame, metric="roc_auc", studies=studies)
    result = run.load_inputs().studies["diagnosis"]
    positive_index = run.load_inputs().context.classes.index(run.load_inputs().positive_name)

    def compute_auc(row):
        held_out = load_held_out(run, row.model_id)
        return roc_auc_score(held_out.labels == positive_index, held_out.outputs[:, positive_index])

    rows_by_action = {row.action: row for row in result.rows}
    remedies = [*result.summary.remedies, *result.summary.rejected_remedies]
    measured = [remedy for remedy in remedies if not remedy.is_extrapolated]
    assert len(measured) > 3
    for remedy in measured:
        expected = compute_auc(rows_by_action[remedy.action]) - compute_auc(result.rows[0])
        assert remedy.gain == pytest.approx(expected, abs=1e-9)


def test_loss_is_weighted_by_the_class_weights_of_the_model(backend):
    frame = make_frame(500, 2, lambda x: x.x0, noise=1.2)
    frame["label"] = np.where(frame.label > 2, "rare", "usual")
    model = LINEAR | {"class_weight": {"rare": 9}}
    studies = [{"kind": "diagnosis", "model": model, "folds": None}]
    run = InProcessRun.from_frame(backend, frame, studies=studies)
    summary = run.load_summary()
    held_out = load_held_out(run, summary.model_id)
    weights = np.where(held_out.labels == 0, 9, 1)
    expected = log_loss(held_out.labels, held_out.outputs, sample_weight=weights)
    assert summary.scores[summary.score_column] == pytest.approx(expected)
    # In the unweighted loss, this model is worse than the class frequencies.
    assert summary.validation_loss > run.load_inputs().baseline["validation_loss"]
    assert "no model beats" not in run.load_digest().verdict[0].text


def test_best_model_cannot_be_resampled():
    with pytest.raises(ValidationError, match="folds=3 cannot be combined with model='best'"):
        Diagnosis(model="best", folds=3)


def test_screening_finds_planted_labels_and_noise_columns():
    frame = make_frame(1000, 12, lambda x: x.x0 + x.x1, noise=0)
    is_flipped = np.arange(1000) % 20 == 0
    frame["label"] = np.where((frame.label > 0) ^ is_flipped, "yes", "no")
    rows = prepare_frame(frame).unsealed
    is_wrong = (rows.values[:, 0] + rows.values[:, 1] > 0) != rows.labels
    is_dropped = ~np.isin(rows.train, drop_label_issues(rows, rows.train))
    assert is_dropped[is_wrong[rows.train]].mean() > 0.7
    assert is_dropped[~is_wrong[rows.train]].mean() < 0.05
    names = find_uninformative_columns(rows, rows.train, seed=0)
    assert len(names) >= 8
    assert not {"x0", "x1"} & set(names)
