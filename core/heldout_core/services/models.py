"""Lookup, loading and deletion of a run's finished fits by model id."""

from dataclasses import replace
from functools import lru_cache

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.access import storage_quota
from heldout_core.errors import Conflict, NotTested
from heldout_core.fitting.fit import Fit, FitResult, format_model_id, split_model_id
from heldout_core.fitting.predictions import Predictions
from heldout_core.models.backbones.embedding import Embedder
from heldout_core.models.backbones.sources import BackboneSources
from heldout_core.parallel import MAX_THREADS, cpu_count
from heldout_core.scheduling.schedule import parse_fit
from heldout_core.seal import hidden_scores
from heldout_core.services.finalist_sources import get_export_key, list_model_evaluations
from heldout_core.serving.export import Export
from heldout_core.store.backend import Backend
from heldout_core.store.files import FileStore
from heldout_core.store.fits import RunFitStore, check_stored_in_service
from heldout_core.store.queries import build_model_not_found_error, find_run
from heldout_core.store.records import EvaluationRecord, FitRecord, RunRecord
from heldout_core.studies.context import StudyContext


def load_finished_fits(
    session: Session, run_id: str, *, with_deleted: bool = True
) -> dict[str, tuple[Fit, FitResult]]:
    query = select(FitRecord).filter_by(run_id=run_id).where(FitRecord.result.is_not(None))
    return {
        format_model_id(run_id, record.key): parse_fit_record(record)
        for record in session.scalars(query.order_by(FitRecord.key))
        if with_deleted or not record.deleted
    }


def find_model(session: Session, model_id: str) -> FitRecord:
    record = session.get(FitRecord, split_model_id(model_id))
    if record is None or record.result is None or record.deleted:
        raise build_model_not_found_error(model_id)
    return record


def delete_model(backend: Backend, model_id: str) -> None:
    """Delete the weights, so that the model cannot be a finalist. Its result row remains."""
    with backend.database.begin_write_session() as session:
        record = find_model(session, model_id)
        if (run := find_run(session, record.run_id, lock=True)).state != "succeeded":
            raise Conflict(
                f"The run has not succeeded, so its studies may still need model '{model_id}'. "
                "Delete the run instead."
            )
        if list_model_evaluations(session, run, model_id):
            raise Conflict(
                f"Model '{model_id}' is a finalist of a test evaluation. Delete its run instead."
            )
        record.deleted = True
    backend.files.delete_model(record.run_id, record.key)
    storage_quota.update_stored_bytes(backend, RunRecord, record.run_id)


def open_fit_store(backend: Backend, run_id: str) -> RunFitStore:
    return RunFitStore(backend.files, run_id, backend.files.load_unsealed_rows(run_id))


def open_model(backend: Backend, model_id: str) -> tuple[Fit, RunFitStore]:
    """Return a fitted model's fit, and the store of its run."""
    with backend.database.begin_read_session() as session:
        fit = find_fitted_model(session, model_id)
    return fit, open_fit_store(backend, split_model_id(model_id)[0])


def find_fitted_model(session: Session, model_id: str) -> Fit:
    fit, fit_result = parse_fit_record(find_model(session, model_id))
    if fit_result.state != "fitted":
        raise Conflict(
            f"The fit of model '{model_id}' has {fit_result.state}, so it has no weights. Choose "
            "a model with state 'fitted'."
        )
    return fit


def get_decision_threshold(
    backend: Backend, model_id: str, predictions: Predictions
) -> float | None:
    """Return the frozen threshold, or else the one that a test evaluation would freeze."""
    with backend.database.begin_read_session() as session:
        run = find_run(session, split_model_id(model_id)[0])
        evaluations = list_model_evaluations(session, run, model_id)
        fit = parse_fit(find_model(session, model_id))
    context = StudyContext(**run.context)
    if context.class_count != 2:
        return None
    if evaluations:
        return float(evaluations[0].thresholds[model_id])
    positive_index = context.classes.index(run.preparation["positive"])
    return predictions.choose_threshold(context.get_final_threshold(fit.model), positive_index)


def check_tested(backend: Backend, model_id: str) -> tuple[str, str]:
    """Return the run id and the key under which the model's export is stored.

    Raises NotTested unless the model is a successfully evaluated finalist, and Conflict if it is
    external.
    """
    run_id = split_model_id(model_id)[0]
    with backend.database.begin_read_session() as session:
        check_stored_in_service(model_id, parse_fit(find_model(session, model_id)))
        query = select(EvaluationRecord.finalists).filter_by(run_id=run_id, state="succeeded")
        if model_id in (session.scalar(query) or ()):
            return run_id, get_export_key(run_id, model_id)
        for evaluation in list_model_evaluations(session, find_run(session, run_id), model_id):
            if evaluation.state == "succeeded":
                return evaluation.run_id, get_export_key(evaluation.run_id, model_id)
    raise NotTested(
        "Only a finalist can predict or be exported, once its test evaluation has succeeded. "
        f"See /v1/runs/{run_id}/test-evaluation."
    )


def load_tested_export(backend: Backend, model_id: str) -> Export:
    """The card lacks the test scores while a share hides them."""
    export = _load_export(backend.files, *check_tested(backend, model_id))
    if _are_scores_hidden(backend, model_id, is_admin=False):
        export = replace(export, card=hidden_scores.redact_model_card(export.card))
    return _attach_backbones(backend, export)


def load_export_file(backend: Backend, model_id: str, is_admin: bool) -> bytes:
    """The file has no backbone's weights, since all runs share those."""
    if _are_scores_hidden(backend, model_id, is_admin):
        return replace(load_tested_export(backend, model_id), embedder=None).to_bytes()
    return backend.files.load_export(*check_tested(backend, model_id))


def build_standalone_export(backend: Backend, model_id: str, is_admin: bool) -> bytes:
    """Return the export's file, with the weights of its backbones."""
    content = load_export_file(backend, model_id, is_admin)
    if (export := Export.from_bytes(content)).list_backbones():
        return _attach_backbones(backend, export).to_bytes()
    return content


def _attach_backbones(backend: Backend, export: Export) -> Export:
    if export.predictor.feature_schema.image_encoding is None:
        return export
    sources = BackboneSources(backend.settings.backbone_directories)
    embedder = Embedder(sources.read_weights, thread_count=min(cpu_count(), MAX_THREADS))
    return replace(export, embedder=embedder)


def _are_scores_hidden(backend: Backend, model_id: str, is_admin: bool) -> bool:
    with backend.database.begin_read_session() as session:
        run = find_run(session, find_model(session, model_id).run_id)
        return hidden_scores.are_scores_hidden(session, run, is_admin)


@lru_cache(maxsize=8)
def _load_export(files: FileStore, run_id: str, key: str) -> Export:
    return Export.from_bytes(files.load_export(run_id, key))


def parse_fit_record(record: FitRecord) -> tuple[Fit, FitResult]:
    return parse_fit(record), FitResult.model_validate(record.result)
