"""Comparison of runs. It excludes test scores, because selecting by them would bias them."""

from collections.abc import Iterator, Sequence

import numpy as np

from heldout_core.data.hashing import is_in
from heldout_core.errors import InvalidInput
from heldout_core.report.grids import build_grid
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.schema import Grid
from heldout_core.schema import ResponseModel, Row
from heldout_core.services.model_comparison import ModelComparison, compare_models
from heldout_core.services.reports import load_report_inputs
from heldout_core.store.backend import Backend
from heldout_core.store.queries import find_run
from heldout_core.store.records import RunRecord
from heldout_core.studies.averaging import build_result_row


class Comparison(ResponseModel):
    rows: list[Row]
    """For each run: `run_id`, `name`, `state`, `target`, and its best model's row."""
    same_validation_rows: bool
    """If not, a difference between the runs may come from the rows and not from the models."""
    notes: list[str]
    """Why the scores may not be comparable."""
    table: Grid
    """The main columns of `rows`, rounded for reading."""
    paired: ModelComparison | None
    """If the runs have the same split: their best models on the same rows, with differences."""


def build_comparison(backend: Backend, run_ids: Sequence[str]) -> Comparison:
    with backend.database.begin_read_session() as session:
        runs = [find_run(session, run_id) for run_id in run_ids]
        all_inputs = [load_report_inputs(session, backend.files, run) for run in runs]
    first_hashes, *other_hashes = (backend.files.load_split(run.split_digest)[1] for run in runs)
    split_notes = [
        f"Runs {runs[0].id} and {run.id} have different validation rows "
        f"({len(first_hashes):,} and {len(hashes):,}, "
        f"with {int(is_in(hashes, first_hashes).sum()):,} in common), "
        "so their scores can differ for that reason alone."
        for run, hashes in zip(runs[1:], other_hashes, strict=True)
        if not np.array_equal(np.sort(hashes), np.sort(first_hashes))
    ]
    rows, fold_notes = [_build_run_row(inputs) for inputs in all_inputs], []
    if not _have_same_scored_rows(runs, all_inputs):
        for row, inputs in zip(rows, all_inputs, strict=True):
            result = inputs.models[inputs.leader_ids[0]][1] if inputs.leader_ids else None
            if not result or not (partition := result.validation_partition):
                continue
            subject = f"The best model of run {inputs.context.run_id}"
            if 0 < partition.row_count == inputs.context.validation_row_count:
                row |= partition.metrics
                fold_notes.append(
                    f"{subject} is scored here on the {partition.row_count:,} validation rows "
                    f"only, and in its run on {result.scored_row_count:,} held-out rows."
                )
            else:
                split_notes.append(
                    f"{subject} is scored on {result.scored_row_count:,} rows that its folds held "
                    "out, which are not the other runs' rows, so the scores can differ for that "
                    "reason alone."
                )
    score_columns = dict.fromkeys(
        f"validation_{metric}" for inputs in all_inputs for metric in inputs.metrics
    )
    return Comparison(
        rows=rows,
        same_validation_rows=not split_notes,
        notes=[*split_notes, *fold_notes, *_list_caveats(all_inputs)],
        table=build_grid(
            "Each run's best model", rows, ["run_id", "name", "model", *score_columns]
        ),
        paired=_compare_best_models(backend, rows),
    )


def _compare_best_models(backend: Backend, rows: Sequence[Row]) -> ModelComparison | None:
    """Return None if the models cannot be paired. The comparison's notes then say why."""
    model_ids = [row["model_id"] for row in rows if "model_id" in row]
    if len(model_ids) < len(rows):
        return None
    try:
        return compare_models(backend, model_ids)
    except InvalidInput:
        return None


def _have_same_scored_rows(runs: Sequence[RunRecord], all_inputs: Sequence[ReportInputs]) -> bool:
    """Whether the best models have the same folds of the same split. Bagging scores other rows."""
    keys = set()
    for run, inputs in zip(runs, all_inputs, strict=True):
        if inputs.leader_ids:
            sampling = inputs.models[inputs.leader_ids[0]][0].sampling
            keys.add((run.split_digest, sampling.folds, sampling.bagged_folds, sampling.seed))
    return len(keys) < 2


def _build_run_row(inputs: ReportInputs) -> Row:
    run_columns = {
        "run_id": inputs.context.run_id,
        "name": inputs.spec["name"] or inputs.dataset_name,
        "state": inputs.state,
        "target": inputs.preparation["target"],
    }
    if not inputs.leader_ids:
        return run_columns
    best_id = inputs.leader_ids[0]
    fit, result = inputs.models[best_id]
    model_columns = {"model": inputs.get_label(best_id)} | build_result_row(fit, best_id, result)
    # The run's columns come first, and its `state` overrides the fit's.
    return run_columns | model_columns | run_columns


def _list_caveats(all_inputs: Sequence[ReportInputs]) -> Iterator[str]:
    targets = {(inputs.preparation["target"], inputs.preparation["task"]) for inputs in all_inputs}
    if len(targets) > 1:
        yield "The runs differ in their target or task, so their scores measure different things."
    if len({inputs.spec.get("weight") for inputs in all_inputs}) > 1:
        yield "The runs differ in their row weights, so their scores measure different things."
    if len({inputs.context.metric for inputs in all_inputs}) > 1:
        yield "The runs chose their best models by different metrics."
    for inputs in all_inputs:
        if inputs.state != "succeeded":
            yield f"Run {inputs.context.run_id} is unfinished: its state is '{inputs.state}'."
