"""Recording of a task's results or of its permanent failure."""

from collections.abc import Callable

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from heldout_core.fitting.fit import FitResult
from heldout_core.scheduling import progress, schedule
from heldout_core.schema import Finding
from heldout_core.store.records import (
    EvaluationRecord,
    FitRecord,
    RunRecord,
    StudyRecord,
    TaskRecord,
)
from heldout_core.studies.best_model import uses_best
from heldout_core.studies.context import StudyContext

STUDY_SKIPPED = "study_skipped"
SKIP_PREFIX = "The study '{name}' cannot run, and is left out: "

type ResultWriter = Callable[[Session], None]


def list_unfinished_fits(session: Session, task: TaskRecord) -> list[str]:
    """Return the keys of the task's fits that no attempt has finished."""
    query = select(FitRecord.key).filter_by(run_id=task.run_id).where(FitRecord.result.is_(None))
    return list(session.scalars(query.where(FitRecord.key.in_(task.subjects))))


def record_task_failure(session: Session, task: TaskRecord, reason: str) -> None:
    """Record a permanent failure. Failed fits are stored as results, and their run continues."""
    if task.kind == "fit":
        context = StudyContext(**session.get_one(RunRecord, task.run_id).context)
        failure = FitResult.from_error(reason, context.class_count)
        record_fit_results(
            session, task.run_id, dict.fromkeys(list_unfinished_fits(session, task), failure)
        )
    elif task.kind == "evaluation":
        evaluation = session.get_one(EvaluationRecord, task.run_id)
        evaluation.state = "failed"
        evaluation.error = f"{reason} Resuming the run tries it again."
        emit_evaluation_event(session, evaluation)
    else:
        run = session.get_one(RunRecord, task.run_id)
        index = int(task.subjects[0]) if task.kind == "study" else None
        if index is not None and uses_best(run.spec["studies"][index]):
            # The champion is already chosen, so its test evaluation must stay possible.
            record_skipped_study(session, session.get_one(StudyRecord, (run.id, index)), reason)
        else:
            schedule.stop_run(session, run, "failed", reason)


def record_skipped_study(session: Session, study: StudyRecord, reason: str) -> None:
    """End a study without a result, so that the other studies can finish."""
    run = session.get_one(RunRecord, study.run_id)
    message = SKIP_PREFIX.format(name=study.name) + reason
    findings = [
        *run.preparation["findings"],
        Finding(code=STUDY_SKIPPED, message=message).model_dump(),
    ]
    study.result = {}
    run.preparation = run.preparation | {"findings": findings}


def get_skip_messages(run: RunRecord) -> dict[str, str]:
    """Return the message of each skipped study's finding, by study name."""
    return {
        study["name"]: finding["message"]
        for finding in run.preparation["findings"]
        if finding["code"] == STUDY_SKIPPED
        for study in run.spec["studies"]
        if finding["message"].startswith(SKIP_PREFIX.format(name=study["name"]))
    }


def reset_studies(session: Session, run: RunRecord) -> None:
    """Discard the studies' results, so that they are planned and summarized again."""
    session.execute(update(StudyRecord).filter_by(run_id=run.id).values(result=None))
    findings = [item for item in run.preparation["findings"] if item["code"] != STUDY_SKIPPED]
    run.preparation = run.preparation | {"findings": findings}


def emit_evaluation_event(session: Session, evaluation: EvaluationRecord) -> None:
    run = session.get_one(RunRecord, evaluation.run_id)
    progress.emit_event(session, run, "evaluation", {"state": evaluation.state})


def record_fit_results(session: Session, run_id: str, results: dict[str, FitResult]) -> None:
    changes = [
        {"run_id": run_id, "key": key, "result": result.model_dump(mode="json")}
        for key, result in results.items()
    ]
    if changes:
        session.execute(update(FitRecord), changes)
