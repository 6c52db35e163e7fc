"""A share's leaderboard: each user's latest champion, scored on the same terms."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.access.roster import build_roster
from heldout_core.arrays import Floats
from heldout_core.data.target import choose_positive
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.intervals import IntervalEstimator
from heldout_core.evaluation.metrics import Metric, Scorer, list_metrics
from heldout_core.evaluation.ranking import rank_models
from heldout_core.evaluation.thresholds import DEFAULT_THRESHOLD
from heldout_core.fitting.fit import split_model_id
from heldout_core.formatting import format_list
from heldout_core.report.trust import list_leaking_columns
from heldout_core.schema import ResponseModel, Row
from heldout_core.serving.export import Export
from heldout_core.store.backend import Backend
from heldout_core.store.files import FileStore
from heldout_core.store.queries import filter_shared_runs
from heldout_core.store.records import (
    DatasetRecord,
    EvaluationRecord,
    LookRecord,
    RunRecord,
    ShareRecord,
    TokenRecord,
)

NO_EVALUATION_NOTE = "No test evaluation has succeeded."
DROPPED_ROWS_NOTE = "The run's `weight` leaves out rows that the other runs have."


class LeaderboardRow(ResponseModel):
    rank: int | None = None
    """1 plus the number of users who are better by more than noise. Null without a score."""
    user: str
    """The user's name."""
    score: float | None = None
    """The test score of the champion of the user's latest evaluation."""
    score_low: float | None = None
    """The lower end of its 95% interval."""
    score_high: float | None = None
    """The upper end of its 95% interval."""
    difference: float | None = None
    """`score` minus the score of the first row."""
    difference_low: float | None = None
    """The lower end of its paired 95% interval, which allows for the number of users."""
    difference_high: float | None = None
    """The upper end of that interval."""
    tied_with: list[str] = []
    """The users whose difference from this one may be noise."""
    looks: int
    """The user's test evaluations on this data set."""
    model: str | None = None
    """The champion, in words."""
    threshold: float | None = None
    """For two classes: the probability from which the run's positive class is predicted."""
    made_outside: bool | None = None
    """Whether the user supplied the champion's predictions."""
    model_id: str | None = None
    """The champion's id."""
    run_id: str | None = None
    """The run that was evaluated."""
    evaluated_at: datetime | None = None
    """When its evaluation was requested."""
    note: str | None = None
    """Why the row has no rank, or why its score may be too good."""


class Leaderboard(ResponseModel):
    metric: Metric
    """The metric of the scores."""
    positive: str | None = None
    """For two classes: the class that precision, recall, F1 and average precision are about."""
    rows: list[LeaderboardRow]
    """The best score first, and users without a rank last."""
    notes: list[str] = []
    """Caveats that apply to the intervals."""


@dataclass(frozen=True)
class Entry:
    run: RunRecord
    evaluation: EvaluationRecord

    @property
    def champion_row(self) -> Row:
        row: Row = (self.evaluation.result or {})["rows"][0]
        return row


def list_entries(session: Session, dataset_id: str) -> dict[str, Entry]:
    """Return each user's latest successful evaluation. The best would reward looking often."""
    query = select(RunRecord, EvaluationRecord).join(EvaluationRecord)
    query = filter_shared_runs(query, dataset_id).where(EvaluationRecord.state == "succeeded")
    records = session.execute(query.order_by(EvaluationRecord.created_at))
    return {run.owner: Entry(run, evaluation) for run, evaluation in records}


def build_leaderboard(backend: Backend, dataset_id: str, metric: Metric) -> Leaderboard:
    with backend.database.begin_read_session() as session:
        entries, share = list_entries(session, dataset_id), session.get(ShareRecord, dataset_id)
        rows = _list_user_rows(session, dataset_id, share, entries)
    entries, files = _select_current_entries(entries, share, rows), backend.files
    outputs = {user: _load_champion_outputs(files, entry) for user, entry in entries.items()}
    # A run drops its rows of weight 0, and with them possibly a class.
    complete_runs = {
        user: entry.run
        for user, entry in entries.items()
        if len(outputs[user]) == entry.run.preparation["split"]["test"]
    }
    for user in entries.keys() - complete_runs.keys():
        rows[user].note = DROPPED_ROWS_NOTE
    if not complete_runs:
        return Leaderboard(metric=metric, rows=[*rows.values()])
    reference = min(complete_runs.values(), key=lambda run: bool(run.spec.get("weight")))
    classes = reference.preparation["classes"]
    if metric not in (metrics := list_metrics(len(classes))):
        raise InvalidInput(
            f"metric={metric!r} is undefined for task={reference.preparation['task']!r}. "
            f"Choose from: {', '.join(metrics)}.",
            "metric",
        )
    unsealed = files.load_unsealed_rows(reference.id)
    positive = choose_positive(classes, unsealed.labels[unsealed.train], None)
    sealed = files.load_sealed_rows(reference.id)
    models = {}
    for user, run in complete_runs.items():
        if run.preparation["classes"] == classes:
            rows[user].threshold = threshold = _get_threshold(entries[user], metric)
            models[user] = outputs[user], _build_scorer(run, outputs[user], positive, threshold)
        else:
            rows[user].note = DROPPED_ROWS_NOTE
    estimator = IntervalEstimator.for_split(sealed.labels, sealed.groups, sealed.times)
    standings = rank_models(models, sealed.labels, metric, estimator)
    for user in models.keys() - standings.keys():
        rows[user].note = f"The champion's {metric} is undefined on the test rows."
    ranked_rows = [
        rows.pop(user).model_copy(update=asdict(standing)) for user, standing in standings.items()
    ]
    return Leaderboard(
        metric=metric,
        positive=None if positive is None else classes[positive],
        rows=[*ranked_rows, *rows.values()],
        notes=estimator.list_notes(positive),
    )


def _list_user_rows(
    session: Session, dataset_id: str, share: ShareRecord | None, entries: dict[str, Entry]
) -> dict[str, LeaderboardRow]:
    """Return a row without scores for each user who has an entry or is bound by the share."""
    unbound_users = _list_unbound_users(session, dataset_id)
    rows = {}
    for roster_row in build_roster(session, dataset_id, every_look=False):
        user, look_count = roster_row["user"], roster_row["looks"]
        if entry := entries.get(user):
            label_query = select(LookRecord.champion).filter_by(run_id=entry.run.id)
            rows[user] = LeaderboardRow(
                user=user,
                looks=look_count,
                model=(session.scalars(label_query).first() or {}).get("model"),
                made_outside=bool(entry.champion_row.get("made_outside")),
                model_id=entry.evaluation.finalists[0],
                run_id=entry.run.id,
                evaluated_at=datetime.fromtimestamp(entry.evaluation.created_at, UTC),
                note=_describe_target_leakage(session, entry),
            )
        elif share and share.includes(user) and user not in unbound_users:
            rows[user] = LeaderboardRow(user=user, looks=look_count, note=NO_EVALUATION_NOTE)
    return rows


def _describe_target_leakage(session: Session, entry: Entry) -> str | None:
    """A model that is fitted outside the service has only the share's released columns."""
    run = session.get(RunRecord, split_model_id(entry.evaluation.finalists[0])[0])
    if run is None or entry.champion_row.get("made_outside"):
        return None
    names = list_leaking_columns(run.preparation["findings"])
    return f"Uses columns that give the target away: {format_list(names)}." if names else None


def _list_unbound_users(session: Session, dataset_id: str) -> set[str]:
    """List the administrators and the uploader, whom a share's terms do not bind."""
    administrators = select(TokenRecord.owner).filter_by(is_admin=True)
    uploader = select(DatasetRecord.owner).filter_by(id=dataset_id)
    return {"", *session.scalars(administrators.union(uploader))}


def _select_current_entries(
    entries: dict[str, Entry], share: ShareRecord | None, rows: dict[str, LeaderboardRow]
) -> dict[str, Entry]:
    """Return the entries on the share's terms, or else the latest. Others get a note."""

    def get_terms(run: RunRecord) -> tuple[str, str, str]:
        return run.split_digest, run.preparation["target"], run.preparation["task"]

    if not entries:
        return {}
    latest = max(entries.values(), key=lambda entry: entry.evaluation.created_at)
    terms = (share.split_digest, share.target, share.task) if share else get_terms(latest.run)
    comparable = {user: entry for user, entry in entries.items() if get_terms(entry.run) == terms}
    for user in entries.keys() - comparable.keys():
        rows[user].note = "The run has the target or the split of an earlier share."
    return comparable


def _load_champion_outputs(files: FileStore, entry: Entry) -> Floats:
    try:
        return files.load_champion_outputs(entry.run.id)
    except FileNotFoundError:
        # Format 1 stored only the model.
        content = files.load_export(*split_model_id(entry.evaluation.finalists[0]))
        values = files.load_sealed_rows(entry.run.id).values
        return Export.from_bytes(content).predictor.predict(values)


def _get_threshold(entry: Entry, metric: Metric) -> float | None:
    """The default threshold for a rare class maximizes F1, which can cost much accuracy."""
    evaluation = entry.evaluation
    threshold: float | None = evaluation.thresholds.get(evaluation.finalists[0])
    # Format 1 did not record the rule, so its thresholds count as chosen.
    has_rule = bool((evaluation.result or {}).get("threshold_rule", True))
    is_default = threshold is not None and not has_rule
    return DEFAULT_THRESHOLD if is_default and metric == "accuracy" else threshold


def _build_scorer(
    run: RunRecord, outputs: Floats, positive: int | None, threshold: float | None
) -> Scorer:
    """Return a scorer for the class `positive` that makes the decisions of the run's class."""
    preparation = run.preparation
    if positive is None or preparation["classes"][positive] == preparation["positive"]:
        return Scorer(positive, threshold)
    is_positive = Scorer(1 - positive, threshold).predict_classes(outputs) == positive
    return Scorer(positive, float(outputs[is_positive, positive].min(initial=np.inf)))
