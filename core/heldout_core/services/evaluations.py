"""Requesting, running and reading a run's single test evaluation."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

from pydantic import Field
from sqlalchemy.orm import Session

from heldout_core import limits
from heldout_core.data.rows import SealedRows, UnsealedRows
from heldout_core.errors import AlreadyEvaluated, Conflict, InvalidInput, RunNotSucceeded, Sealed
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.thresholds import DEFAULT_THRESHOLD, ThresholdRule
from heldout_core.fitting.fit import Fit, FitResult, split_model_id
from heldout_core.models.base import TrainingContext
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.report.evaluation_text import describe_external_models
from heldout_core.scheduling import schedule
from heldout_core.schema import Row, Spec
from heldout_core.seal import ledger, seen_rows
from heldout_core.seal.evaluation_artifacts import build_evaluation_artifacts
from heldout_core.seal.finalists import Finalist, fit_trivial_baseline, plan_refit, refit_finalist
from heldout_core.seal.scoring import TestScores, evaluate_finalists
from heldout_core.services import finalist_sources
from heldout_core.services.idempotency import IdempotencyCallback, skip_recording
from heldout_core.services.models import load_finished_fits, open_fit_store
from heldout_core.serving.calibration import Calibration
from heldout_core.serving.card import build_model_card
from heldout_core.serving.export import Export
from heldout_core.serving.profile import Profile
from heldout_core.store.backend import Backend
from heldout_core.store.fits import RunFitStore
from heldout_core.store.queries import ACTIVE_STATES, find_run
from heldout_core.store.records import EvaluationRecord, RunRecord
from heldout_core.studies.averaging import build_result_row
from heldout_core.studies.context import StudyContext
from heldout_core.studies.fit_limits import check_fit
from heldout_core.studies.model_selection import choose_finalists, choose_uploaded_finalist


class EvaluationRequest(Spec):
    models: list[str] | None = Field(default=None, min_length=1, max_length=limits.FINALISTS)
    """Model ids, from this run or your other runs on its split. By default, the best of each family
    on the validation rows. An uploaded model is the champion only if it is named first."""
    threshold: ThresholdRule | None = None
    """For two classes: how each finalist's threshold is chosen. By default, as the spec says."""
    refit: bool = False
    """First refit the finalists on training and validation rows, with all else frozen."""


def request_evaluation(
    backend: Backend,
    run_id: str,
    request: EvaluationRequest,
    on_created: IdempotencyCallback = skip_recording,
) -> EvaluationRecord:
    """Freeze the finalists and queue their evaluation. A rejected request changes no state."""
    with backend.database.begin_read_session() as session:
        run = get_evaluable_run(session, run_id)
        seen_rows.check_test_rows_unseen(session, backend.files, run)
        runs = finalist_sources.find_source_runs(session, run, request.models or ())
        finished_fits = _load_available_fits(session, runs)
    finalists = choose_finalists(finished_fits, run.spec["metric"], request.models)
    if request.models is None:
        finalists += choose_uploaded_finalist(finished_fits, run.spec["metric"])
    finalist_fits = {model_id: finished_fits[model_id] for model_id in finalists}
    finalist_sources.check_same_labels(backend.files, run, [*runs.values()][1:])
    _check_sealed_predictions(backend, finalist_fits, request.refit)
    if request.refit:
        _check_refits(finalist_fits, runs)
    rule = request.threshold or StudyContext(**run.context).threshold
    evaluation = EvaluationRecord(
        run_id=run_id,
        state="queued",
        finalists=finalists,
        thresholds=_choose_thresholds(backend, run, finalist_fits, rule),
        refit=request.refit,
        result={"threshold_rule": rule.model_dump() if rule else None}
        | finalist_sources.serialize_foreign_fits(run_id, finalist_fits),
    )
    with backend.database.begin_write_session() as session:
        run = get_evaluable_run(session, run_id, lock=True)
        if not finalist_fits.keys() <= _load_available_fits(session, runs).keys():
            raise Conflict(
                f"A finalist of run '{run_id}' was deleted concurrently. Repeat the request."
            )
        finalist_sources.check_frozen_settings(session, run, evaluation)
        on_created(session, run_id)
        ledger.record_test_evaluation(session, run)
        session.add(evaluation)
        task = schedule.add_task(session, run_id, "evaluation")
    backend.broker.publish([task])
    return evaluation


def _load_available_fits(
    session: Session, run_ids: Iterable[str]
) -> dict[str, tuple[Fit, FitResult]]:
    return {
        model_id: model
        for run_id in run_ids
        for model_id, model in load_finished_fits(session, run_id, with_deleted=False).items()
    }


def get_evaluable_run(session: Session, run_id: str, lock: bool = False) -> RunRecord:
    run = find_run(session, run_id, lock=lock)
    if session.get(EvaluationRecord, run_id):
        raise AlreadyEvaluated(
            f"Run '{run_id}' has had its one test evaluation. "
            f"GET /v1/runs/{run_id}/test-evaluation reads it."
        )
    if run.state != "succeeded":
        suggestion = "Wait for it to finish" if run.state in ACTIVE_STATES else "Resume it"
        raise RunNotSucceeded(
            f"A test evaluation requires the run state 'succeeded', got '{run.state}'. "
            f"{suggestion}, then repeat the request."
        )
    return run


def _check_sealed_predictions(
    backend: Backend, finalist_fits: dict[str, tuple[Fit, FitResult]], refit: bool
) -> None:
    for model_id, (fit, fit_result) in finalist_fits.items():
        if not fit.model.is_external:
            continue
        key = _get_tested_key(fit, fit_result, refit)
        if backend.files.has_sealed_predictions(split_model_id(model_id)[0], key):
            continue
        subject = f"Model '{model_id}' was fitted outside the service"
        if refit:
            raise InvalidInput(
                f"{subject}, which cannot refit it and has no test predictions of a refit. "
                "Remove refit, or leave the model out of `models`.",
                "refit",
            )
        raise InvalidInput(
            f"{subject}, which has no predictions of it for the test rows. Leave it out of "
            "`models`.",
            "models",
        )


def _get_tested_key(fit: Fit, fit_result: FitResult, refit: bool) -> str:
    """Return the key under which an external finalist's test predictions are stored."""
    return plan_refit(fit, fit_result.metrics).key if refit else fit.key


def _check_refits(
    finalist_fits: dict[str, tuple[Fit, FitResult]], runs: dict[str, RunRecord]
) -> None:
    for model_id, (fit, fit_result) in finalist_fits.items():
        if fit.dependencies or fit.model.is_external:
            continue
        context = StudyContext(**runs[split_model_id(model_id)[0]].context)
        refit_sizes = {
            "train_row_count": context.train_row_count + context.validation_row_count,
            "validation_row_count": 0,
        }
        try:
            check_fit(plan_refit(fit, fit_result.metrics), context.model_copy(update=refit_sizes))
        except InvalidInput as error:
            raise InvalidInput(
                f"Model '{model_id}' is too large: {error.message}", "refit"
            ) from None


def _choose_thresholds(
    backend: Backend,
    run: RunRecord,
    finalist_fits: dict[str, tuple[Fit, FitResult]],
    rule: ThresholdRule | None,
) -> dict[str, float]:
    context = StudyContext(**run.context)
    if rule:
        rule.check_applicable(context.class_count, context.validation_row_count)
    if context.class_count != 2:
        return {}
    open_store, thresholds = cache(partial(open_fit_store, backend)), {}
    for model_id, (fit, _) in finalist_fits.items():
        store = open_store(split_model_id(model_id)[0])
        positive_index = store.rows.feature_schema.positive
        predictions = store.load_predictions(fit)
        is_positive = predictions.labels == positive_index
        default_rule = ThresholdRule(value=DEFAULT_THRESHOLD)
        if is_positive.any():
            default_rule = context.get_final_threshold(fit.model)
        scores = predictions.outputs[:, positive_index]
        thresholds[model_id] = (rule or default_rule).choose_threshold(
            scores, is_positive, predictions.weights
        )
    return thresholds


def perform_evaluation(
    backend: Backend, run: RunRecord, rows: UnsealedRows, training_context: TrainingContext
) -> tuple[Row, Artifacts]:
    """Score the frozen finalists on the test rows, and store an export of each evaluated model."""
    with backend.database.begin_read_session() as session:
        evaluation = session.get_one(EvaluationRecord, run.id)
        run_ids = dict.fromkeys(split_model_id(model_id)[0] for model_id in evaluation.finalists)
        runs = {run_id: find_run(session, run_id) for run_id in run_ids}
        finished_fits = {run_id: load_finished_fits(session, run_id) for run_id in runs}
    stores = {run.id: RunFitStore(backend.files, run.id, rows)}
    stores |= {run_id: open_fit_store(backend, run_id) for run_id in runs.keys() - stores.keys()}
    finalists = []
    for model_id in evaluation.finalists:
        run_id = split_model_id(model_id)[0]
        finalists.append(
            _load_finalist(stores[run_id], finished_fits[run_id], model_id, evaluation)
        )
    baseline, sealed_rows = (
        fit_trivial_baseline(rows, training_context),
        backend.files.load_sealed_rows(run.id),
    )
    if run.uses_share:
        sealed_rows = _withhold_class_names(sealed_rows, rows.feature_schema.classes)
    if evaluation.refit:
        *finalists, baseline = (
            refit_finalist(finalist, training_context) for finalist in (*finalists, baseline)
        )
    scores, evaluated_finalists = evaluate_finalists(finalists, baseline, rows, sealed_rows)
    if run.uses_share:
        # The scores with and without one row would reveal that row's error.
        scores.outliers = None
        backend.files.save_champion_outputs(run.id, evaluated_finalists[0].outputs)
    with backend.database.begin_read_session() as session:
        prior_look_count = ledger.count_prior_looks(session, backend.files, run)
        used_fraction = ledger.compute_used_fraction(session, backend.files, run)
    scores.notes[:0] = _build_ledger_notes(prior_look_count, used_fraction)
    if labels := [item.fit.model.get_label() for item in finalists if item.fit.model.is_external]:
        scores.notes.insert(0, describe_external_models(labels, run.uses_share))
    scores.notes += finalist_sources.list_foreign_leaks(run, runs.values())
    ledger_fields = {"prior_looks": prior_look_count, "previously_used": used_fraction}
    for source_run in runs.values():
        _save_exports(backend, run.id, source_run, finalists, scores, ledger_fields)
    artifacts = build_evaluation_artifacts(
        scores,
        evaluated_finalists,
        rows.feature_schema,
        None if run.uses_share else sealed_rows,
        rows.images,
    )
    result: Row = scores.model_dump(mode="json") | (evaluation.result or {}) | ledger_fields
    training_context.raise_if_cancelled()
    label = finalists[0].fit.model.get_label()
    ledger.record_champion(backend.database, run.id, label, result["rows"][0])
    return result, artifacts


def _save_exports(
    backend: Backend,
    evaluation_run_id: str,
    run: RunRecord,
    finalists: list[Finalist],
    scores: TestScores,
    ledger_fields: Row,
) -> None:
    """Store an export of each finalist that `run` has fitted in the service."""
    run_metadata = {name: run.preparation[name] for name in ("split", "fingerprint")}
    run_metadata |= {"findings": [finding["message"] for finding in run.preparation["findings"]]}
    run_metadata |= ledger_fields | {"notes": scores.notes, "spec": run.spec}
    profile = None
    for finalist, row in zip(finalists, scores.rows, strict=False):
        if finalist.test_predictor is None or split_model_id(finalist.model_id)[0] != run.id:
            continue
        profile = profile or Profile.fit(finalist.validation_predictions.rows)
        export = Export(
            finalist.test_predictor,
            build_model_card(finalist.test_predictor, row, scores.rows[-1], run_metadata),
            Calibration.fit(finalist.validation_predictions, finalist.scorer),
            profile,
        )
        key = finalist_sources.get_export_key(evaluation_run_id, finalist.model_id)
        backend.files.save_export(evaluation_run_id, key, export.to_bytes())


def _load_finalist(
    store: RunFitStore,
    finished_fits: dict[str, tuple[Fit, FitResult]],
    model_id: str,
    evaluation: EvaluationRecord,
) -> Finalist:
    fit, fit_result = finished_fits[model_id]
    threshold = evaluation.thresholds.get(model_id)
    predictor = external_outputs = test_values = None
    if fit.model.is_external:
        key = _get_tested_key(fit, fit_result, evaluation.refit)
        external_outputs = store.files.load_sealed_predictions(store.run_id, key)
    else:
        predictor = replace(store.load_predictor(fit), threshold=threshold)
        if store.run_id != evaluation.run_id:
            test_values = store.files.load_sealed_rows(store.run_id).values
    family_specs = {
        repr(other.model)
        for other, _ in finished_fits.values()
        if other.model.family == fit.model.family
    }
    return Finalist(
        model_id,
        fit,
        build_result_row(fit, model_id, fit_result),
        fit_result.history,
        Scorer(store.rows.feature_schema.positive, threshold),
        store.load_training_predictions(fit),
        store.load_predictions(fit),
        predictor,
        external_outputs,
        test_values,
        len(family_specs),
    )


def _withhold_class_names(sealed_rows: SealedRows, known_classes: list[str]) -> SealedRows:
    """Replace the names of classes that occur only in test rows, since they are sealed values."""
    numbers = range(1, len(sealed_rows.classes) - len(known_classes) + 1)
    return replace(
        sealed_rows, classes=[*known_classes, *(f"(withheld {number})" for number in numbers)]
    )


def _build_ledger_notes(prior_look_count: int, used_fraction: float) -> list[str]:
    notes = []
    if prior_look_count:
        notes.append(
            f"{prior_look_count} earlier evaluation(s) scored some of these test rows. If that "
            "guided this run, its test scores are too good."
        )
    if used_fraction:
        notes.append(
            f"Other runs trained or validated on {used_fraction:.0%} of these test rows. If they "
            "guided this run, its test scores are too good."
        )
    return notes


def find_evaluation(session: Session, run_id: str) -> EvaluationRecord:
    find_run(session, run_id)
    if evaluation := session.get(EvaluationRecord, run_id):
        return evaluation
    raise Sealed(
        f"The test rows are still sealed. POST /v1/runs/{run_id}/test-evaluation starts the run's "
        "only test evaluation."
    )
