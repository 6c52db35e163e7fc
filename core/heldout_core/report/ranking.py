"""The ranking of the model families, each by its best model, on rows that all were scored on."""

from dataclasses import dataclass, replace

from heldout_core.evaluation.metrics import LOSSES, get_rank_key
from heldout_core.formatting import format_count
from heldout_core.report.formatting import format_header
from heldout_core.report.grids import build_grid
from heldout_core.report.inputs import FAMILY_NOUNS, ReportInputs
from heldout_core.report.own_model import find_gap
from heldout_core.report.schema import Section
from heldout_core.report.subject import list_best_fold_rows
from heldout_core.schema import Row
from heldout_core.studies.model_selection import BASELINE, choose_finalists, is_own_model
from heldout_core.studies.search.study import SearchSummary

LOSS_GUIDE = (
    "The loss (log loss) judges the predicted probabilities: it is 0 for a perfect model, and a "
    "confident mistake costs more than a hesitant one."
)


@dataclass(frozen=True)
class Ranking:
    best_id: str
    scores_by_id: dict[str, Row]
    baseline_scores: Row | None
    rows_text: str
    own_id: str | None = None
    """The user's estimator as given. It is marked in place of the best model."""


def build_ranking_section(inputs: ReportInputs) -> Section | None:
    if not (ranking := _collect_scores(inputs)):
        return None
    metric, scores_by_id = inputs.context.metric, ranking.scores_by_id
    sorted_ids = sorted(scores_by_id, key=lambda key: get_rank_key(scores_by_id[key], metric))
    ranked_ids = list(dict.fromkeys([ranking.best_id, *sorted_ids]))
    rows = [
        _build_row(inputs, model_id, scores_by_id[model_id], f"{rank}. ")
        for rank, model_id in enumerate(ranked_ids, start=1)
    ]
    if ranking.baseline_scores:
        rows.append(_build_row(inputs, BASELINE, ranking.baseline_scores))
    marked_index = ranked_ids.index(ranking.own_id or ranking.best_id)
    grid = build_grid("", rows, ["family", "model", *inputs.metrics], best_index=marked_index)
    grid.best_label = "your model" if ranking.own_id else "best model"
    shown_metric = metric if metric in inputs.metrics else inputs.metrics[0]
    headline = (
        f"Each family's best model, by {format_header(shown_metric)} on {ranking.rows_text} "
        f"({'lower' if shown_metric in LOSSES else 'higher'} is better)."
    )
    texts = [headline]
    if sorted_ids[0] != ranking.best_id and _get_family(inputs, ranking.best_id) == "ensemble":
        texts.append(
            "A single model scores better here, but it is the best of several that were tried on "
            "these rows, which flatters it. The ensemble stays first unless it is clearly beaten."
        )
    return Section(
        id="ranking",
        title="The ranking",
        kind="ranking",
        how_to_read=LOSS_GUIDE if inputs.context.class_count else "",
        headline=headline,
        texts=texts,
        tables=[grid],
        notes=[
            text
            for result in inputs.studies.values()
            if isinstance(summary := result.summary, SearchSummary)
            and summary.best
            and summary.best.model_id in ranked_ids
            for text in summary.list_texts()
        ],
    )


def _collect_scores(inputs: ReportInputs) -> Ranking | None:
    if not inputs.leader_ids:
        return _collect_fold_scores(inputs)
    leader_id = inputs.leader_ids[0]
    if not is_own_model(inputs.models[leader_id][0]):
        return _collect_leader_scores(inputs, leader_id)
    # The user's estimator leads the finalists whatever its score, so it is ranked like the others.
    own_id, reference_id, _ = find_gap(inputs, leader_id) or (leader_id, leader_id, None)
    ranking = _collect_leader_scores(inputs, reference_id)
    own_id = leader_id if leader_id in ranking.scores_by_id else own_id
    scores_by_id = ranking.scores_by_id | {own_id: inputs.models[own_id][1].metrics}
    metric = inputs.context.metric
    other_id = next((key for key in scores_by_id if key != own_id), own_id)
    best_id = min(other_id, own_id, key=lambda key: get_rank_key(scores_by_id[key], metric))
    return replace(ranking, best_id=best_id, scores_by_id=scores_by_id, own_id=own_id)


def _collect_leader_scores(inputs: ReportInputs, best_id: str) -> Ranking:
    """Bagged models are scored on all their folds, and single fits on the validation rows."""
    if row_count := inputs.models[best_id][1].scored_row_count:
        bagged_models = {
            model_id: (fit, result)
            for model_id, (fit, result) in inputs.models.items()
            if result.scored_row_count == row_count
        }
        model_ids = [best_id, *choose_finalists(bagged_models, inputs.context.metric, None)]
        return Ranking(
            best_id,
            {model_id: bagged_models[model_id][1].metrics for model_id in model_ids},
            next(
                (result.metrics for fit, result in bagged_models.values() if fit.model.trivial),
                None,
            ),
            f"the same {format_count(row_count, 'held-out row')}",
        )
    scores_by_id = {}
    for model_id in inputs.leader_ids:
        _, result = inputs.models[model_id]
        if result.validation_partition:
            scores_by_id[model_id] = result.validation_partition.metrics
        elif not result.scored_row_count:
            scores_by_id[model_id] = result.metrics
    rows_text = f"the same {format_count(inputs.context.validation_row_count, 'validation row')}"
    return Ranking(best_id, scores_by_id, inputs.baseline, rows_text)


def _collect_fold_scores(inputs: ReportInputs) -> Ranking | None:
    """Without validation rows, only the studies with folds have scores."""
    best_by_family: dict[str, Row] = {}
    for row in list_best_fold_rows(inputs):
        best_by_family.setdefault(row["family"], row)
    if not best_by_family:
        return None
    scores_by_id = {row["model_id"]: row for row in best_by_family.values()}
    return Ranking(next(iter(scores_by_id)), scores_by_id, None, "folds of the training rows")


def _get_family(inputs: ReportInputs, model_id: str) -> str:
    if model_id not in inputs.models:
        return BASELINE
    return inputs.models[model_id][0].model.family


def _build_row(inputs: ReportInputs, model_id: str, scores: Row, rank_prefix: str = "") -> Row:
    family = _get_family(inputs, model_id)
    return {
        "family": rank_prefix + FAMILY_NOUNS.get(family, family.replace("_", " ")),
        "model": inputs.get_label(model_id).removeprefix(f"{BASELINE}: "),
    } | {metric: scores.get(f"validation_{metric}") for metric in inputs.metrics}
