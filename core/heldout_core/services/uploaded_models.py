"""Adding a model to a finished run from its predictions, which were made anywhere."""

import hashlib

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from heldout_core import limits
from heldout_core.access import storage_quota
from heldout_core.arrays import Floats
from heldout_core.errors import Conflict, RunNotSucceeded
from heldout_core.evaluation.metrics import Scorer
from heldout_core.fitting.fit import Fit, FitResult, format_model_id
from heldout_core.fitting.predictions import Predictions
from heldout_core.models.uploaded import UploadedSpec
from heldout_core.readers.options import ReadOptions
from heldout_core.services.feature_tables import format_keys, list_withheld_columns, load_row_keys
from heldout_core.serving.prediction_files import parse_prediction_file
from heldout_core.store.backend import Backend
from heldout_core.store.queries import find_run
from heldout_core.store.records import FitRecord, RunRecord
from heldout_core.studies.context import StudyContext

MISMATCH_WARNING = (
    "On the validation rows, the predictions are worse than guessing. Before the test evaluation, "
    "check that each is in the row of its key, and has the right class or the target's scale."
)


def add_uploaded_model(
    backend: Backend, run_id: str, name: str, content: bytes, options: ReadOptions
) -> tuple[str, list[str]]:
    """Read a file of predictions in this process. Returns the model id, and warnings."""
    with backend.database.begin_read_session() as session:
        run = find_receiving_run(session, run_id)
    rows, row_keys = backend.files.load_unsealed_rows(run_id), load_row_keys(backend, run)
    # Errors quote the first keys, so their order must not reveal that of the sealed rows.
    keys = np.append(row_keys.unsealed[rows.validation], row_keys.sealed)
    order = np.argsort(keys)
    outputs, warnings = parse_prediction_file(
        content, options, rows.feature_schema, format_keys(keys[order])
    )
    validation_outputs, sealed_outputs = np.split(
        outputs[np.argsort(order)], [len(rows.validation)]
    )
    validation = Predictions(rows, rows.validation, validation_outputs)
    if _is_worse_than_guessing(validation):
        warnings.append(MISMATCH_WARNING)
    return store_uploaded_model(backend, run, name, validation, sealed_outputs), warnings


def _is_worse_than_guessing(validation: Predictions) -> bool:
    scorer = Scorer(validation.rows.feature_schema.positive)
    metric, chance_score = ("roc_auc", 0.5) if validation.outputs.ndim == 2 else ("r2", 0)
    score = validation.compute_scores(scorer, "validation")[f"validation_{metric}"]
    return score is not None and bool(score < chance_score)


def find_receiving_run(session: Session, run_id: str, lock: bool = False) -> RunRecord:
    """Return the run, or raise if it cannot take another uploaded model."""
    run = find_run(session, run_id, lock=lock)
    list_withheld_columns(session, run)
    if run.state != "succeeded":
        raise RunNotSucceeded(
            f"Uploading predictions requires the run state 'succeeded', got '{run.state}'. Repeat "
            "the request when the run has succeeded."
        )
    is_uploaded = FitRecord.fit["model"]["family"].as_string() == "uploaded"
    query = select(func.count()).select_from(FitRecord).filter_by(run_id=run_id, deleted=False)
    if (session.scalar(query.where(is_uploaded)) or 0) >= limits.UPLOADED_MODELS:
        raise Conflict(
            f"Run '{run_id}' has {limits.UPLOADED_MODELS} uploaded models, which is the limit. "
            "Delete one with DELETE /v1/models/{model_id}."
        )
    return run


def store_uploaded_model(
    backend: Backend, run: RunRecord, name: str, validation: Predictions, sealed_outputs: Floats
) -> str:
    """Score `validation`, and store `sealed_outputs` unscored. Returns the model id.

    The same name and predictions give the same id, so a repeated request adds nothing.
    """
    digest = hashlib.sha256(validation.outputs.tobytes() + sealed_outputs.tobytes())
    model = UploadedSpec(name=name, digest=digest.hexdigest()[:24])
    fit, files = Fit(model=model, is_candidate=False), backend.files
    result = _score_validation_rows(validation, StudyContext(**run.context))
    added_bytes = validation.outputs.nbytes + validation.indices.nbytes + sealed_outputs.nbytes
    with backend.database.begin_read_session() as session:
        storage_quota.check_quota(backend, session, run.owner, added_bytes)
    files.save_predictions(run.id, fit.key, validation.indices, validation.outputs)
    files.save_sealed_predictions(run.id, fit.key, sealed_outputs)
    with backend.database.begin_write_session() as session:
        find_receiving_run(session, run.id, lock=True)
        session.merge(
            FitRecord(
                run_id=run.id,
                key=fit.key,
                fit=fit.model_dump(mode="json"),
                result=result.model_dump(mode="json"),
                deleted=False,
                is_candidate=False,
            )
        )
    storage_quota.update_stored_bytes(backend, RunRecord, run.id)
    return format_model_id(run.id, fit.key)


def _score_validation_rows(validation: Predictions, context: StudyContext) -> FitResult:
    """The training rows are unknown, so their count and scores are None."""
    scorer = Scorer(validation.rows.feature_schema.positive)
    metrics = {"train_size": None} | FitResult.from_error("", context.class_count).metrics
    return FitResult(
        state="fitted", metrics=metrics | validation.compute_scores(scorer, "validation")
    )
