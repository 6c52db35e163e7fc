"""Loading of a run's stored results, for its digest and for comparisons."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.report.inputs import ReportInputs
from heldout_core.report.schema import Digest
from heldout_core.report.sections import build_digest
from heldout_core.scheduling.task_results import get_skip_messages
from heldout_core.schema import Row
from heldout_core.seal import hidden_scores, ledger
from heldout_core.services.finalist_sources import FOREIGN_FITS, parse_foreign_fits
from heldout_core.services.models import load_finished_fits
from heldout_core.store.files import FileStore
from heldout_core.store.queries import find_run
from heldout_core.store.records import (
    ArtifactRecord,
    EvaluationRecord,
    RunRecord,
    StudyRecord,
)
from heldout_core.studies.context import StudyContext
from heldout_core.studies.kinds import STUDY_RESULT_ADAPTER
from heldout_core.studies.results import StudyResult
from heldout_core.studies.run_spec import RunSpec


def load_digest(
    session: Session, files: FileStore, run: RunRecord, is_admin: bool = False
) -> Digest:
    studies = RunSpec.model_validate(run.spec).studies or []
    return build_digest(load_report_inputs(session, files, run, is_admin), [*studies])


def load_report_inputs(
    session: Session, files: FileStore, run: RunRecord, is_admin: bool = False
) -> ReportInputs:
    """Test scores that a share hides are included only if `is_admin`."""
    evaluation = session.get(EvaluationRecord, run.id)
    return ReportInputs(
        state=run.state,
        error=run.error,
        spec=run.spec,
        context=StudyContext(**run.context),
        preparation=run.preparation,
        dataset_name=run.dataset_name,
        machines=run.machines,
        baseline=run.baseline,
        models=load_finished_fits(session, run.id, with_deleted=False)
        | parse_foreign_fits(evaluation),
        studies=load_study_results(session, run.id),
        skip_messages=get_skip_messages(run),
        artifacts=list_artifact_names(session, run, is_admin),
        evaluation=serialize_evaluation(session, evaluation, is_admin) if evaluation else None,
        earlier_looks=[
            {"run_id": look.run_id, "created_at": look.created_at}
            for look in ledger.list_earlier_looks(session, run)
        ],
        prior_look_count=0 if evaluation else ledger.count_prior_looks(session, files, run),
    )


def load_study_results(session: Session, run_id: str) -> dict[str, StudyResult]:
    query = select(StudyRecord).filter_by(run_id=run_id).order_by(StudyRecord.position)
    return {
        study.name: STUDY_RESULT_ADAPTER.validate_python(study.result)
        for study in session.scalars(query)
        if study.result
    }


def list_artifact_names(session: Session, run: RunRecord, is_admin: bool = False) -> list[str]:
    names = sorted(session.scalars(select(ArtifactRecord.name).filter_by(run_id=run.id)))
    if hidden_scores.are_scores_hidden(session, run, is_admin):
        return [name for name in names if not name.startswith(hidden_scores.TEST_ARTIFACT_PREFIX)]
    return names


def serialize_evaluation(session: Session, record: EvaluationRecord, is_admin: bool = False) -> Row:
    selection = {
        "champion": record.finalists[0],
        "finalists": record.finalists,
        "refit": record.refit,
    }
    evaluation = selection | {"state": record.state, "error": record.error} | (record.result or {})
    evaluation.pop(FOREIGN_FITS, None)
    if hidden_scores.are_scores_hidden(session, find_run(session, record.run_id), is_admin):
        return hidden_scores.redact_evaluation(evaluation)
    return evaluation
