"""The test section's text and table on the decision threshold of two classes."""

from heldout_core.evaluation.thresholds import DEFAULT_THRESHOLD, ThresholdRule
from heldout_core.report.evaluation_text import describe_threshold_goal
from heldout_core.report.formatting import format_value
from heldout_core.report.grids import build_grid
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.schema import Grid
from heldout_core.schema import Row

SCORE_COLUMNS = "test_precision", "test_recall", "test_f1", "false_positives", "false_negatives"


def list_threshold_texts(inputs: ReportInputs, evaluation: Row) -> list[str]:
    if not (rows := _list_champion_rows(evaluation)):
        return []
    text = (
        f"The champion predicts that '{inputs.target_name}' is '{inputs.positive_name}' if the "
        f"probability is at least {format_value(rows[0]['threshold'])}."
    )
    return list(filter(None, [text, describe_threshold_goal(evaluation)]))


def list_threshold_tables(inputs: ReportInputs, evaluation: Row) -> list[Grid]:
    """The first row has the chosen threshold, and a second has 0.5 if that differs."""
    if not (rows := _list_champion_rows(evaluation)):
        return []
    goals = [_describe_goal(inputs, evaluation), "none: for comparison"]
    rows = [row | {"goal": goal} for row, goal in zip(rows, goals, strict=False)]
    title = f"The champion by threshold, for '{inputs.positive_name}'"
    grid = build_grid(title, rows, ["threshold", "goal", *SCORE_COLUMNS], best_index=0)
    grid.best_label = "chosen"
    return [grid]


def _list_champion_rows(evaluation: Row) -> list[Row]:
    champion_id = evaluation["rows"][0]["model_id"]
    return [row for row in evaluation["thresholds"] if row["model_id"] == champion_id]


def _describe_goal(inputs: ReportInputs, evaluation: Row) -> str:
    if "threshold_rule" not in evaluation:
        return "not recorded"  # by release 0.1.0
    champion, _ = inputs.models[evaluation["champion"]]
    rule = inputs.context.get_final_threshold(champion.model)
    if evaluation["threshold_rule"]:
        rule = ThresholdRule.model_validate(evaluation["threshold_rule"])
    for metric, goal in ("recall", rule.recall), ("precision", rule.precision):
        if goal:
            return f"{metric} of at least {format_value(goal, metric)}"
    if costs := rule.costs:
        return (
            f"the lowest cost, at {costs.false_positive:g} for a false positive and "
            f"{costs.false_negative:g} for a false negative"
        )
    if rule.best:
        return "the best F1"
    return "the likelier class" if rule.value == DEFAULT_THRESHOLD else "the value that you gave"
