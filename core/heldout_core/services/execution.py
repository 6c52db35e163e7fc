"""Execution of each task kind.

A task computes outside any transaction and returns a function that writes its result. The worker
calls that function only if it still holds the task's lease.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.arrays import Arrays
from heldout_core.data.rows import UnsealedRows
from heldout_core.errors import InvalidInput
from heldout_core.fitting.composition import compose_fit
from heldout_core.fitting.fit import Fit, FitResult
from heldout_core.fitting.prediction_requests import PredictionRequest, PredictionsRequired
from heldout_core.fitting.predictions import Predictions
from heldout_core.fitting.training import run_fits
from heldout_core.models.base import TrainingContext
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.scheduling import progress, schedule
from heldout_core.scheduling.embeddings import EMBEDDING, EmbeddingJob
from heldout_core.scheduling.epochs import EpochLog
from heldout_core.scheduling.grouping import group_fits
from heldout_core.scheduling.task_results import (
    ResultWriter,
    emit_evaluation_event,
    list_unfinished_fits,
    record_fit_results,
    record_skipped_study,
)
from heldout_core.seal.finalists import fit_trivial_baseline
from heldout_core.services.embeddings import execute_embedding_job
from heldout_core.services.evaluations import perform_evaluation
from heldout_core.services.models import load_finished_fits, parse_fit_record
from heldout_core.store.backend import Backend
from heldout_core.store.checkpoints import RunCheckpointStore
from heldout_core.store.files import FileStore
from heldout_core.store.fits import RunFitStore
from heldout_core.store.outages import retry_on_outage
from heldout_core.store.records import (
    ArtifactRecord,
    EvaluationRecord,
    FitRecord,
    RunRecord,
    StudyRecord,
    TaskRecord,
)
from heldout_core.studies.context import StudyContext
from heldout_core.studies.overview import build_overview
from heldout_core.studies.planning import bind_best_model, plan_next_fits
from heldout_core.studies.run_spec import RunSpec
from heldout_core.studies.study import StudyInputs, StudySpec


@dataclass(frozen=True)
class TaskExecution:
    backend: Backend
    task: TaskRecord
    run: RunRecord
    device: str
    raise_if_cancelled: Callable[[], None]
    checkpoint_store: RunCheckpointStore
    epochs: EpochLog = field(default_factory=EpochLog)
    finished_fits: list[tuple[str, FitResult]] = field(default_factory=list)
    """The fits whose models are stored. The worker records them while the task is running."""

    @property
    def training_context(self) -> TrainingContext:
        class_count = StudyContext(**self.run.context).class_count
        return TrainingContext(
            class_count,
            self.device,
            self.raise_if_cancelled,
            self.epochs.record_epoch,
            self.checkpoint_store,
        )

    def execute(self) -> ResultWriter:
        handlers = {
            "fit": self._execute_fit_task,
            EMBEDDING: self._execute_embedding_task,
            "study": self._execute_study_task,
            "overview": self._execute_overview_task,
            "evaluation": self._execute_evaluation_task,
        }
        return handlers[self.task.kind]()

    @cached_property
    def _store(self) -> RunFitStore:
        files, run_id = self.backend.files, self.run.id
        rows = _load_unsealed_rows(files, run_id)
        return RunFitStore(files, run_id, rows, self.raise_if_cancelled)

    def _execute_embedding_task(self) -> ResultWriter:
        job = EmbeddingJob.from_subject(self.task.subjects[0])
        rows = self._store.rows
        return execute_embedding_job(self.backend, self.run, job, rows, self.training_context)

    def _execute_fit_task(self) -> ResultWriter:
        run_id, context = self.run.id, StudyContext(**self.run.context)
        with self.backend.database.begin_read_session() as session:
            fits = schedule.load_fits(session, run_id, self.task.subjects)
            unfinished_keys = set(list_unfinished_fits(session, self.task))
        rows = self._store.rows
        for group in group_fits(fits, context):
            # An interrupted group is repeated in full, since its fits depend on each other.
            if unfinished_keys.isdisjoint(fit.key for fit in group):
                continue
            self.epochs.track_fits(group, context, rows)
            results = run_fits(group, rows, self.training_context, self._save_predictions)
            for fit, fit_result, arrays in results:
                if fit.key in unfinished_keys:
                    self._finish_fit(fit, fit_result, arrays)
        for fit in fits:
            if fit.dependencies and fit.key in unfinished_keys:
                self._compose_fit(fit)
        return lambda session: record_fit_results(session, run_id, dict(self.finished_fits))

    def _compose_fit(self, fit: Fit) -> None:
        with self.backend.database.begin_read_session() as session:
            members = [
                parse_fit_record(session.get_one(FitRecord, (self.run.id, key)))
                for key in fit.dependencies
            ]
        fit_result, composition = compose_fit(fit, members, self._store, self.training_context)
        if composition:
            self._save_predictions(fit, composition.predictions)
        if composition and (train := composition.training_predictions):
            arguments = self.run.id, fit.key, train.indices, train.outputs
            self._retry_write(partial(self.backend.files.save_training_predictions, *arguments))
        self._finish_fit(fit, fit_result, composition.arrays if composition else None)

    def _save_predictions(self, fit: Fit, predictions: Predictions) -> None:
        if fit.stores_predictions:
            arguments = self.run.id, fit.key, predictions.indices, predictions.outputs
            self._retry_write(partial(self.backend.files.save_predictions, *arguments))

    def _finish_fit(self, fit: Fit, fit_result: FitResult, arrays: Arrays | None) -> None:
        if arrays is not None and not fit.model.is_external:
            self._retry_write(partial(self.backend.files.save_model, self.run.id, fit.key, arrays))
        self.finished_fits.append((fit.key, fit_result))

    def _retry_write(self, write: Callable[[], None]) -> None:
        """Retry, so that a short outage does not discard a finished fit."""
        settings = self.backend.settings
        retry_on_outage(write, settings.heartbeat_seconds, settings.lease_seconds / 2)

    def _execute_study_task(self) -> ResultWriter:
        """Plan the study's next round of fits, or summarize the study if it needs no more."""
        study_index = int(self.task.subjects[0])
        context = StudyContext(**self.run.context)
        study: StudySpec = (RunSpec.model_validate(self.run.spec).studies or [])[study_index]
        with self.backend.database.begin_read_session() as session:
            finished_fits = load_finished_fits(session, self.run.id)
            context = context.attach_stored_fits(schedule.load_fits(session, self.run.id))
        context = context.model_copy(update={"study_specs": self.run.spec["studies"]})
        fit_results = {fit.key: fit_result for fit, fit_result in finished_fits.values()}

        def get_study_record(session: Session) -> StudyRecord:
            return session.get_one(StudyRecord, (self.run.id, study_index))

        try:
            if study.uses_best:
                study, context = bind_best_model(study, context, finished_fits)
            fits, failures = plan_next_fits(study, context, fit_results)
        except InvalidInput as error:
            reason = error.message
            return lambda session: record_skipped_study(session, get_study_record(session), reason)

        def write_fits(session: Session) -> None:
            schedule.await_fits(session, get_study_record(session), fits)
            record_fit_results(session, self.run.id, failures)

        if fits:
            return write_fits
        inputs = StudyInputs(fit_results, self._store, self.run.spec)
        try:
            study_output = study.summarize(context, inputs)
        except PredictionsRequired as error:
            return self._request_predictions(study_index, list(error.requests.values()))
        study_output.artifacts.model_labels = {
            model_id: fit.model.get_label() for model_id, (fit, _) in finished_fits.items()
        }
        result = study_output.result.model_dump(mode="json")
        if context.best_fit:
            result["summary"]["model_id"] = context.get_model_id(context.best_fit)

        def write_result(session: Session) -> None:
            get_study_record(session).result = result
            run = session.get_one(RunRecord, self.run.id)
            progress.emit_event(session, run, "study", {"name": study.name, "kind": study.kind})

        return self._save_artifacts(study_output.artifacts, write_result)

    def _request_predictions(
        self, study_index: int, requests: list[PredictionRequest]
    ) -> ResultWriter:
        for request in requests:
            self.backend.files.save_prediction_request(self.run.id, request.id, request.arrays)
        return lambda session: schedule.await_predictions(
            session, self.run.id, study_index, requests
        )

    def _execute_overview_task(self) -> ResultWriter:
        overview = build_overview(rows := _load_unsealed_rows(self.backend.files, self.run.id))
        baseline = fit_trivial_baseline(rows, self.training_context).row

        def write_result(session: Session) -> None:
            run = session.get_one(RunRecord, self.run.id)
            run.overview = overview.model_dump(mode="json")
            run.baseline = baseline

        return self._save_artifacts(overview.build_artifacts(self._store), write_result)

    def _execute_evaluation_task(self) -> ResultWriter:
        rows = _load_unsealed_rows(self.backend.files, self.run.id)
        result, artifacts = perform_evaluation(self.backend, self.run, rows, self.training_context)

        def write_result(session: Session) -> None:
            evaluation = session.get_one(EvaluationRecord, self.run.id)
            evaluation.state = "succeeded"
            evaluation.result = result
            emit_evaluation_event(session, evaluation)

        return self._save_artifacts(artifacts, write_result)

    def _save_artifacts(self, artifacts: Artifacts, write_result: ResultWriter) -> ResultWriter:
        """Store the files now, and return `write_result` extended to record their names."""
        self.backend.files.save_artifacts(self.run.id, artifacts)

        def write_result_and_artifacts(session: Session) -> None:
            write_result(session)
            stored_names = set(
                session.scalars(select(ArtifactRecord.name).filter_by(run_id=self.run.id))
            )
            new_names = (name for name in artifacts.list_names() if name not in stored_names)
            session.add_all(ArtifactRecord(run_id=self.run.id, name=name) for name in new_names)

        return write_result_and_artifacts


@lru_cache(maxsize=1)
def _load_unsealed_rows(files: FileStore, run_id: str) -> UnsealedRows:
    return files.load_unsealed_rows(run_id)
