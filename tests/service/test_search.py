"""The search, its ensemble as a model, and studies about the best model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, precision_score

from heldout import Client, load_model
from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.fitting.composition import load_fold_predictors
from heldout_core.fitting.predictions import predict_rows
from heldout_core.models.trees.cost import TreesCost
from heldout_core.readers.options import ReadOptions
from heldout_core.scheduling.schedule import load_fits
from heldout_core.services import datasets, execution
from heldout_core.services.comparison import build_comparison
from heldout_core.services.evaluations import EvaluationRequest, request_evaluation
from heldout_core.services.models import open_fit_store
from heldout_core.services.reports import load_digest
from heldout_core.services.runs import resume_run
from heldout_core.services.submission import submit_run
from heldout_core.store.records import FitRecord, RunRecord, StudyRecord
from heldout_core.studies.explain.study import Explain
from heldout_core.studies.run_spec import RunSpec
from heldout_core.studies.search import budget
from tests import support

LINEAR_SEARCH = {"kind": "search", "families": ["linear"]}


def submit_frame(backend, frame, **fields):
    content = frame.to_csv(index=False).encode()
    dataset = datasets.upload_dataset(backend, "t.csv", content, ReadOptions())
    return submit_run(backend, RunSpec(dataset=dataset.id, target="label", **fields))


def run_frame(backend, frame, **fields):
    run_id = submit_frame(backend, frame, **fields)
    support.drain_queue(backend)
    studies = support.read_records(backend, StudyRecord, run_id=run_id)
    return run_id, {study.name: study.result for study in studies}


def get_key(row):
    return row["model_id"].partition("-")[2]


def load_fits_by_key(backend, run_id):
    with backend.database.begin_read_session() as session:
        return {fit.key: fit for fit in load_fits(session, run_id)}


def test_ensemble_is_tested_served_and_exported_as_one_model(api, tmp_path):
    frame = support.make_classification_frame(700, classes=2, seed=31)
    train, test = frame[:400], frame[400:]
    spec = {"dataset": api.upload(train), "target": "label", "studies": [{"kind": "search"}]}
    path, results = api.run(spec | {"split": {"test_dataset": api.upload(test)}})
    summary = results["studies"]["search"]["summary"]
    best = summary["best"]
    assert (best["family"], best["train_size"], summary["scored_rows"]) == ("ensemble", 400, 400)
    assert summary["beats_baseline"]
    assert sum(estimator["weight"] for estimator in best["estimators"]) == pytest.approx(1)
    families = {row["family"] for row in results["studies"]["search"]["rows"]}
    assert families == {"ensemble", "boosted_trees", "mlp", "linear", "frequencies"}

    evaluation = api.evaluate(path, threshold={"precision": 0.95}, refit=True)
    champion = evaluation["rows"][0]
    assert evaluation["champion"] == best["model_id"]
    assert "refit_size" not in champion
    held_out = pd.DataFrame(api.get_json(f"/v1/models/{best['model_id']}/validation-predictions"))
    assert sorted(held_out.row) == list(range(1, 401))
    assert held_out.loss.mean() == pytest.approx(best["validation_loss"])
    positive = api.get_json(path)["spec"]["positive"]
    assert precision_score(held_out["true"], held_out.prediction, pos_label=positive) >= 0.95

    (file := tmp_path / "model").write_bytes(
        api.get(f"/v1/models/{best['model_id']}/export").content
    )
    exported = load_model(file).predict_proba(test)
    with Client(str(api.base_url)) as client:
        served = client.get_model(best["model_id"]).predict(test).filter(like="probability_")
    assert served.to_numpy() == pytest.approx(exported)
    assert log_loss(test.label, exported) == pytest.approx(champion["test_loss"])


def test_ensemble_is_weighted_mean_of_folds_that_hold_out_whole_groups(backend):
    frame = support.make_regression_frame(240).assign(site=np.arange(240) % 30)
    study = {"kind": "search", "families": ["linear", "boosted_trees"]}
    run_id, results = run_frame(backend, frame, studies=[study], split={"group": "site"})
    fits, store = load_fits_by_key(backend, run_id), open_fit_store(backend, run_id)
    best, values = results["search"]["summary"]["best"], store.rows.values
    expected = np.zeros(len(values))
    for estimator in best["estimators"]:
        for key in fits[get_key(estimator)].dependencies:
            expected += estimator["weight"] / 5 * store.load_predictor(fits[key]).predict(values)
            indices, groups = fits[key].sampling.draw_indices(store.rows), store.rows.groups
            assert not set(groups[indices.train]) & set(groups[indices.scored])
    ensemble = fits[get_key(best)]
    assert store.load_predictor(ensemble).predict(values) == pytest.approx(expected)

    weighted_outputs = sum(
        estimator["weight"] * store.load_predictions(fits[get_key(estimator)]).outputs
        for estimator in best["estimators"]
    )
    folds = ensemble.sampling.list_fold_specs()
    for fold, predictor in zip(folds, load_fold_predictors(ensemble, fits, store), strict=True):
        indices = fold.draw_indices(store.rows).scored
        assert predictor.predict(values[indices]) == pytest.approx(weighted_outputs[indices])
    bagged_keys = {key for key, fit in fits.items() if fit.sampling.bagged_folds}
    assert set(backend.files.list_prediction_keys(run_id)) == bagged_keys


def test_search_in_time_order_scores_later_rows_and_trains_on_the_latest(backend):
    generator, days = np.random.default_rng(0), np.arange(400)
    frame = pd.DataFrame({"day": days, "x": generator.normal(size=400), "is_late": days >= 320})
    frame["label"] = frame.x + 10 * frame.is_late + 0.1 * generator.normal(size=400)
    run_id, results = run_frame(backend, frame, studies=[LINEAR_SEARCH], split={"time": "day"})
    fits, store = load_fits_by_key(backend, run_id), open_fit_store(backend, run_id)
    for fit in fits.values():
        if not fit.dependencies:
            indices, times = fit.sampling.draw_indices(store.rows), store.rows.times
            assert times[indices.train].max() < times[indices.scored].min()
    # No fold trains on a late row, so only the refit can know their level.
    predictor = store.load_predictor(fits[get_key(results["search"]["summary"]["best"])])
    sealed = backend.files.load_sealed_rows(run_id)
    assert predictor.predict(sealed.values).mean() > 5


def test_search_in_time_order_omits_folds_that_would_train_on_one_class(backend):
    frame = support.make_classification_frame(200, classes=2).assign(day=np.arange(200))
    frame.loc[:112, "label"] = frame.label[0]
    _, results = run_frame(backend, frame, studies=[LINEAR_SEARCH], split={"time": "day"})
    summary = results["search"]["summary"]
    assert summary["best"]["state"] == "fitted"
    assert summary["scored_rows"] == 2 * (170 // 8)


@pytest.mark.parametrize("seed", range(3))
def test_search_on_noise_does_not_claim_to_beat_the_baseline(backend, seed):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(300, 8))).add_prefix("x")
    labels = generator.normal(size=300) if seed else generator.choice(["a", "b"], 300)
    _, results = run_frame(backend, frame.assign(label=labels), studies=[{"kind": "search"}])
    summary = results["search"]["summary"]
    assert not summary["beats_baseline"]
    assert summary["best"]["validation_loss"] > 0.95 * summary["baseline"]["validation_loss"]


def test_larger_budget_drops_models_after_one_fold(backend):
    study = LINEAR_SEARCH | {"search_budget": 3}
    run_id, results = run_frame(backend, support.make_regression_frame(), studies=[study])
    assert len(results["search"]["summary"]["dropped"]) == 4
    # Three default models, two further ones and the mean are bagged over five folds.
    assert len(results["search"]["rows"]) == 7
    assert len(support.read_records(backend, FitRecord, run_id=run_id)) == 1 + 6 * (1 + 5) + 4


def test_best_waits_for_other_studies_and_never_changes_the_champion(api):
    studies = [
        {"kind": "learning_curve", "model": "best", "sizes": [50, "all"]},
        {"kind": "sweep", "model": "best", "grid": {"C": [1e-6, 100]}},
        {"kind": "compare", "models": {"best": "best", "plain": {"family": "linear"}}},
        LINEAR_SEARCH,
    ]
    path, results = api.run({"dataset": "iris", "studies": studies})
    curve, sweep, compare, search = (results["studies"][study["kind"]] for study in studies)
    best = search["summary"]["best"]
    assert curve["summary"]["model_id"] == compare["summary"]["model_id"] == best["model_id"]
    assert [row["train_size"] for row in curve["rows"]] == [50, 105]
    assert [item["weight"] for item in curve["rows"][0]["estimators"]] == [
        item["weight"] for item in best["estimators"]
    ]
    # The ensemble has no C, so the sweep is about the best model that has.
    assert api.get_json(f"/v1/models/{sweep['summary']['model_id']}")["row"]["family"] == "linear"
    assert api.get_json(path)["spec"]["studies"][0]["model"] == "best"
    assert api.evaluate(path)["finalists"] == [best["model_id"], sweep["summary"]["model_id"]]
    assert api.get(f"{path}/report").status_code == 200


@pytest.mark.parametrize(
    ("studies", "message"),
    [
        ([{"kind": "learning_curve", "model": "best"}], "wait for each other"),
        ([LINEAR_SEARCH, {"kind": "sweep", "model": "best", "grid": {"size": [1]}}], "one family"),
        ([LINEAR_SEARCH, {"kind": "train", "model": "best", "train_size": 999}], "out of range"),
        ([LINEAR_SEARCH, {"kind": "sweep", "model": "best", "grid": {"leaves": [2]}}], "none does"),
        ([LINEAR_SEARCH | {"search_budget": 99}], "less than or equal to 8"),
    ],
)
def test_invalid_study_is_rejected_at_submission(api, studies, message):
    response = api.post("/v1/runs", json={"dataset": "iris", "studies": studies})
    assert response.status_code == 422
    assert message in response.text


def test_clearly_better_model_of_another_study_leads_the_ensemble(api):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(600, 6))).add_prefix("x")
    frame["label"] = frame.x0 * frame.x1 * frame.x2 + 0.01 * generator.normal(size=600)
    studies = [LINEAR_SEARCH, {"kind": "train", "model": {"family": "linear", "degree": 3}}]
    path, results = api.run({"dataset": api.upload(frame), "target": "label", "studies": studies})
    assert api.evaluate(path)["champion"] == results["studies"]["train"]["rows"][0]["model_id"]


def test_fits_planned_from_results_pass_the_limits(backend, monkeypatch):
    studies = [*support.BASELINES, {"kind": "sweep", "model": "best", "grid": {"degree": [1, 4]}}]
    run_id = submit_frame(backend, support.make_classification_frame(), studies=studies)
    monkeypatch.setattr(limits, "TERMS", 100)
    support.drain_queue(backend)
    [sweep] = support.read_records(backend, StudyRecord, run_id=run_id, name="sweep")
    assert [row["state"] for row in sweep.result["rows"]] == ["fitted", "failed"]
    assert "the limit is 100" in sweep.result["rows"][1]["error"]
    assert support.read_records(backend, RunRecord, id=run_id)[0].state == "succeeded"


def test_resume_does_not_run_fits_that_exceed_a_limit(backend, monkeypatch):
    studies = [*support.BASELINES, {"kind": "sweep", "model": "best", "grid": {"degree": [1, 4]}}]
    run_id = submit_frame(backend, support.make_classification_frame(), studies=studies)
    monkeypatch.setattr(limits, "TERMS", 100)
    support.drain_queue(backend)
    with backend.database.begin_write_session() as session:
        session.get_one(RunRecord, run_id).state = "failed"
    resume_run(backend, run_id)
    support.drain_queue(backend)
    [sweep] = support.read_records(backend, StudyRecord, run_id=run_id, name="sweep")
    assert [row["state"] for row in sweep.result["rows"]] == ["fitted", "failed"]


def test_study_that_cannot_be_planned_is_skipped_and_the_run_can_be_evaluated(backend, monkeypatch):
    studies = [*support.BASELINES, {"kind": "bias_variance", "model": "best", "repeats": 20}]
    run_id = submit_frame(backend, support.make_classification_frame(), studies=studies)
    monkeypatch.setattr(limits, "FITS", 10)
    support.drain_queue(backend)
    with backend.database.begin_read_session() as session:
        digest = load_digest(session, backend.files, session.get_one(RunRecord, run_id))
    assert digest.findings[-1].code == "study_skipped"
    assert "a run may have 10" in digest.findings[-1].message
    assert request_evaluation(backend, run_id, EvaluationRequest()).finalists


def test_crashing_study_of_the_best_model_does_not_block_the_evaluation(backend, monkeypatch):
    monkeypatch.setattr(Explain, "summarize", lambda *_: 1 / 0)
    studies = [*support.BASELINES, {"kind": "explain"}]
    run_id, _ = run_frame(backend, support.make_regression_frame(), studies=studies)
    [run] = support.read_records(backend, RunRecord, id=run_id)
    assert "ZeroDivisionError" in run.preparation["findings"][-1]["message"]
    assert request_evaluation(backend, run_id, EvaluationRequest()).finalists


def test_best_without_validation_scores_is_rejected_at_submission(backend):
    train = {"kind": "train", "model": {"family": "linear"}}
    studies = [train, {"kind": "train", "name": "again", "model": "best"}]
    with pytest.raises(InvalidInput, match="0 validation rows"):
        submit_frame(
            backend, support.make_regression_frame(), studies=studies, split={"validation": 0}
        )


def test_teaching_studies_take_the_best_model_that_they_accept(backend):
    studies = [
        LINEAR_SEARCH,
        {"kind": "leakage", "model": "best", "repeats": 1, "folds": 2},
        {"kind": "bias_variance", "model": "best", "repeats": 2, "grid": {"C": [1, 10]}},
    ]
    run_id, results = run_frame(backend, support.make_regression_frame(), studies=studies)
    fits = load_fits_by_key(backend, run_id)
    assert fits[get_key(results["leakage"]["summary"])].model.basis == "polynomial"
    assert fits[get_key(results["bias_variance"]["summary"])].model.family == "linear"
    for name in "leakage", "bias_variance":
        assert {row["state"] for row in results[name]["fits"]} == {"fitted"}


def test_study_about_best_keeps_the_defaults_of_its_unset_fields(backend):
    studies = [
        *support.BASELINES,
        {"kind": "bias_variance", "model": "best"},
        {"kind": "compare", "models": {"best": "best", "network": {"family": "mlp"}}},
    ]
    run_id = submit_frame(backend, support.make_regression_frame(), studies=studies, mode="full")
    *_, bias_variance, compare = support.read_records(backend, RunRecord, id=run_id)[0].spec[
        "studies"
    ]
    assert bias_variance["repeats"] == 200
    assert compare["models"]["network"]["patience"] is None


def test_ensemble_on_a_fold_does_not_tune_its_threshold_on_the_scored_rows(backend):
    studies = [LINEAR_SEARCH, {"kind": "train", "model": "best", "folds": 2}]
    frame, rule = support.make_classification_frame(classes=2), {"best": "f1"}
    run_id, results = run_frame(backend, frame, studies=studies, metric="f1", threshold=rule)
    fits, store = load_fits_by_key(backend, run_id), open_fit_store(backend, run_id)
    for row in results["train"]["fits"]:
        fit, rows = fits[get_key(row)], store.rows
        predictions = predict_rows(
            fit.sampling.draw_indices(rows).train, store.load_predictor(fit), rows
        )
        expected = predictions.choose_threshold(fit.threshold, rows.feature_schema.positive)
        assert row["threshold"] == pytest.approx(expected)


def test_search_keeps_all_folds_if_one_fold_allows_no_further_family(backend, monkeypatch):
    monkeypatch.setattr(TreesCost, "estimate_seconds", lambda self: 1e9)
    study = {"kind": "search", "families": ["linear", "boosted_trees"]}
    run_id = submit_frame(backend, support.make_regression_frame(), studies=[study])
    fits = load_fits_by_key(backend, run_id).values()
    assert {fit.sampling.folds for fit in fits} == {5}
    assert "boosted_trees" not in {fit.model.family for fit in fits}


def test_comparison_scores_an_ensemble_and_a_single_model_on_the_same_rows(backend, monkeypatch):
    frame = support.make_regression_frame()
    search_id, results = run_frame(backend, frame, studies=[LINEAR_SEARCH])
    plain_id, _ = run_frame(backend, frame, studies=support.BASELINES)
    best, store = results["search"]["summary"]["best"], open_fit_store(backend, search_id)
    predictions = store.load_predictions(load_fits_by_key(backend, search_id)[get_key(best)])
    errors = (predictions.outputs - predictions.labels)[store.rows.validation]
    comparison = build_comparison(backend, [search_id, plain_id])
    assert comparison.same_validation_rows
    assert comparison.rows[0]["validation_mae"] == pytest.approx(np.abs(errors).mean())

    monkeypatch.setattr(budget, "LARGE_ROW_COUNT", 10)
    single_fold_id, _ = run_frame(backend, frame, studies=[LINEAR_SEARCH])
    assert not build_comparison(backend, [single_fold_id, plain_id]).same_validation_rows


def test_outlier_in_a_single_fold_does_not_cost_the_ensemble_its_lead(backend, monkeypatch):
    monkeypatch.setattr(budget, "LARGE_ROW_COUNT", 10)
    frame = support.make_regression_frame(2000)
    studies = [LINEAR_SEARCH, {"kind": "train", "model": {"family": "linear"}}]
    run_id = submit_frame(backend, frame, studies=studies)
    rows, fits = backend.files.load_unsealed_rows(run_id), load_fits_by_key(backend, run_id)
    [ensemble] = (fit for fit in fits.values() if fit.model.family == "ensemble")
    labels = rows.labels.copy()
    labels[ensemble.sampling.draw_indices(rows).scored[-1]] += 100 * labels.std()
    monkeypatch.setattr(execution, "_load_unsealed_rows", lambda *_: replace(rows, labels=labels))
    support.drain_queue(backend)
    champion_id = request_evaluation(backend, run_id, EvaluationRequest()).finalists[0]
    assert champion_id.endswith(ensemble.key)


def test_stored_predictions_are_limited(backend, monkeypatch):
    monkeypatch.setattr(limits, "PREDICTION_CELLS", 1000)
    with pytest.raises(InvalidInput, match="predicted values"):
        submit_frame(backend, support.make_classification_frame(), studies=[LINEAR_SEARCH])
