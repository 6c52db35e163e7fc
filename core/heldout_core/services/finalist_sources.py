"""The finalists of a test evaluation that other runs on the same split have fitted.

Such a model stays in its own run, whose one evaluation is unaffected. The look, the scores and the
export belong to the evaluation that names it.
"""

from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.errors import Conflict, InvalidInput
from heldout_core.fitting.fit import Fit, FitResult, split_model_id
from heldout_core.formatting import format_list
from heldout_core.report.trust import list_leaking_columns
from heldout_core.schema import Row
from heldout_core.seal.ledger_groups import select_members
from heldout_core.services import same_split
from heldout_core.store.files import FileStore
from heldout_core.store.records import EvaluationRecord, RunRecord

FOREIGN_FITS = "foreign_fits"
"""The key in `EvaluationRecord.result` of the fits and results of other runs' finalists. The report
reads these copies, so it outlasts those runs."""


def find_source_runs(
    session: Session, run: RunRecord, model_ids: Sequence[str]
) -> dict[str, RunRecord]:
    """Return `run` and the runs of `model_ids`, by id. Another user's run counts as unknown."""
    runs = {run.id: run}
    for index, model_id in enumerate(model_ids):
        run_id, field_path = split_model_id(model_id)[0], f"models[{index}]"
        # PostgreSQL rejects NUL characters in a query.
        if run_id in runs or "\0" in run_id:
            continue
        other = session.get(RunRecord, run_id)
        if other is None or other.owner != run.owner:
            continue
        same_split.check_same_split(run, other, field_path)
        if not _have_same_ledgers(session, run, other):
            raise same_split.build_mismatch_error(run, other, "ledgers", field_path)
        if other.state != "succeeded":
            raise InvalidInput(
                f"A finalist requires the run state 'succeeded', but run '{run_id}' has "
                f"'{other.state}'. Wait for it, or leave the model out.",
                field_path,
            )
        runs[run_id] = other
    return runs


def _have_same_ledgers(session: Session, run: RunRecord, other: RunRecord) -> bool:
    """The look is recorded in the ledgers of `run`, so it must count against the other's cap."""
    ledger_ids, other_ids = (
        set(session.scalars(select_members(*record.ledgers))) for record in (run, other)
    )
    return ledger_ids == other_ids and run.uses_share == other.uses_share


def check_same_labels(files: FileStore, run: RunRecord, others: Sequence[RunRecord]) -> None:
    if not others:
        return
    rows = files.load_unsealed_rows(run.id)
    for other in others:
        difference = same_split.find_label_difference(rows, files.load_unsealed_rows(other.id))
        if not difference and rows.weights is not None:
            # Rows of weight 0 are dropped, so other test weights could misalign the test rows.
            weights = (files.load_sealed_rows(record.id).weights for record in (run, other))
            difference = None if same_split.have_equal_weights(*weights) else "row weights"
        if difference:
            raise same_split.build_mismatch_error(run, other, difference, "models")


def list_related_evaluations(session: Session, run: RunRecord) -> list[EvaluationRecord]:
    """List the evaluations that can have a model of `run` as a finalist, the oldest first."""
    query = select(EvaluationRecord).join(RunRecord, RunRecord.id == EvaluationRecord.run_id)
    query = query.where(RunRecord.owner == run.owner, RunRecord.split_digest == run.split_digest)
    return list(session.scalars(query.order_by(EvaluationRecord.created_at)))


def list_model_evaluations(
    session: Session, run: RunRecord, model_id: str
) -> list[EvaluationRecord]:
    """List the evaluations that have this model of `run` as a finalist, the oldest first."""
    evaluations = list_related_evaluations(session, run)
    return [evaluation for evaluation in evaluations if model_id in evaluation.finalists]


def check_frozen_settings(session: Session, run: RunRecord, evaluation: EvaluationRecord) -> None:
    """A model id must stand for one tested model, whichever evaluation's export is served."""
    for earlier in list_related_evaluations(session, run):
        for model_id in sorted({*earlier.finalists} & {*evaluation.finalists}):
            threshold = earlier.thresholds.get(model_id)
            if earlier.refit != evaluation.refit:
                field_path, value = "refit", str(earlier.refit).lower()
            elif threshold != evaluation.thresholds.get(model_id):
                field_path, value = "threshold", str(threshold)
            else:
                continue
            raise InvalidInput(
                f"The evaluation of run '{earlier.run_id}' has tested model '{model_id}' with "
                f"{field_path}={value}. Use the same, or leave the model out of `models`.",
                field_path,
            )


def serialize_foreign_fits(run_id: str, finalist_fits: Mapping[str, tuple[Fit, FitResult]]) -> Row:
    """Return the entry of `EvaluationRecord.result` for the finalists of other runs, if any."""
    fits = {
        model_id: [fit.model_dump(mode="json"), fit_result.model_dump(mode="json")]
        for model_id, (fit, fit_result) in finalist_fits.items()
        if split_model_id(model_id)[0] != run_id
    }
    return {FOREIGN_FITS: fits} if fits else {}


def parse_foreign_fits(evaluation: EvaluationRecord | None) -> dict[str, tuple[Fit, FitResult]]:
    stored_fits = (evaluation.result or {}).get(FOREIGN_FITS, {}) if evaluation else {}
    return {
        model_id: (
            Fit(**fit, key=split_model_id(model_id)[1], is_candidate=False),
            FitResult.model_validate(fit_result),
        )
        for model_id, (fit, fit_result) in stored_fits.items()
    }


def list_foreign_leaks(run: RunRecord, source_runs: Iterable[RunRecord]) -> list[str]:
    """The report of `run` has the findings about its own features only."""
    return [
        f"The scores of the finalists from run {other.id} may be too good: "
        f"'{other.preparation['target']}' is given away by {format_list(names)}."
        for other in source_runs
        if other.id != run.id and (names := list_leaking_columns(other.preparation["findings"]))
    ]


def list_dependent_evaluations(session: Session, run: RunRecord) -> list[EvaluationRecord]:
    """List the evaluations of other runs that have a finalist from `run`."""
    return [
        evaluation
        for evaluation in list_related_evaluations(session, run)
        if evaluation.run_id != run.id
        and any(split_model_id(model_id)[0] == run.id for model_id in evaluation.finalists)
    ]


def check_evaluations_finished(run_id: str, evaluations: Iterable[EvaluationRecord]) -> None:
    for evaluation in evaluations:
        if evaluation.state != "succeeded":
            raise Conflict(
                f"A model of run '{run_id}' is a finalist in the test evaluation of run "
                f"'{evaluation.run_id}', whose state is '{evaluation.state}'. Delete the run when "
                "that evaluation has succeeded."
            )


def get_export_key(evaluation_run_id: str, model_id: str) -> str:
    """Return the export's name among the files of the evaluation's run. Fit keys repeat in runs."""
    run_id, key = split_model_id(model_id)
    return key if run_id == evaluation_run_id else run_id + key
