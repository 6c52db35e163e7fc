"""Detecting columns that nearly determine the target, using training rows only."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Ints, Labels
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.quick_model import METRIC_NAMES, ScoringSample
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.spec import DataSpec
from heldout_core.data.target_sums import find_near_sum
from heldout_core.data.text_values import WORD_PATTERN, extract_numbers
from heldout_core.formatting import format_list
from heldout_core.schema import Finding

MIN_ROWS, MAX_CELLS, MAX_BINS = 40, 400_000, 50
# Thresholds on a column's skill: the fraction of the trivial model's error that it removes.
MIN_LEAK_SKILL, MIN_DOMINANT_LEAK_SKILL = 0.97, 0.8
MAX_SUMMANDS, MAX_SUMMED_COLUMNS = 12, 300
MAX_TEXT_ROWS, MAX_TEXT_CHARACTERS = 2000, 2000
NUMBER_PATTERN = r"-?[0-9]{1,30}(?:\.[0-9]+)?"


@dataclass(frozen=True)
class _Sum:
    leaking_columns: list[str]
    description: str


def detect_target_leakage(rows: UnsealedRows, spec: DataSpec) -> list[Finding]:
    if rows.train_row_count < MIN_ROWS:
        return []
    target = rows.feature_schema.target
    column_sum, skills = _examine_columns(rows)
    summands = column_sum.leaking_columns if column_sum else []
    leaking_columns = _select_leaking_columns(
        {name: skill for name, skill in skills.items() if name not in summands}
    )

    def build_finding(code: str, names: list[str], description: str) -> Finding:
        spec_fields = spec.model_dump(mode="json", exclude_unset=True)
        message = (
            f"{description} Only you know whether that is known at prediction time. "
            "If not, these scores are too good: run again with the suggested `spec`, which has "
            "that under `exclude`."
        )
        exclude = [*spec.exclude, *summands, *leaking_columns]
        return Finding(
            code=code, columns=names, message=message, spec=spec_fields | {"exclude": exclude}
        )

    findings = []
    if column_sum:
        finding = build_finding("columns_sum_to_target", summands, column_sum.description)
        findings.append(_add_score_without_columns(finding, rows))
    if leaking_columns:
        description = (
            f"Each of these columns nearly gives away '{target}': {format_list(leaking_columns)}."
        )
        findings.append(build_finding("column_gives_target_away", leaking_columns, description))
    return findings


def find_near_exact_leaks(rows: UnsealedRows) -> set[str]:
    """Return the columns that leave a model next to no error, alone or in a sum."""
    column_sum, skills = _examine_columns(rows)
    leaking_columns = {name for name, skill in skills.items() if skill >= MIN_LEAK_SKILL}
    return leaking_columns | set(column_sum.leaking_columns if column_sum else ())


def _add_score_without_columns(finding: Finding, rows: UnsealedRows) -> Finding:
    sample = ScoringSample.draw(rows, tuple(finding.columns))
    if not sample.has_enough_units:
        return finding
    score = round(sample.compute_score(), 4)
    message = (
        f"{finding.message} Without {format_list(finding.columns)}, a quick model has "
        f"{METRIC_NAMES[sample.metric]} {score:.2f}."
    )
    return finding.model_copy(
        update={"message": message, "cv_metric": sample.metric, "cv_score_without_columns": score}
    )


def _examine_columns(rows: UnsealedRows) -> tuple[_Sum | None, dict[str, float]]:
    """Return a sum that involves the target, and each column's skill, on a sample of rows."""
    feature_schema = rows.feature_schema
    max_row_count = max(MAX_CELLS // len(feature_schema.features), 1000)
    sample_indices = np.random.default_rng(0).permutation(rows.train_row_count)[:max_row_count]
    values = np.asarray(extract_numbers(rows.values[sample_indices]), dtype=float)
    labels = rows.labels[sample_indices]
    skills: dict[str, float] = {}
    groups = None if rows.groups is None else rows.groups[sample_indices]
    for index, feature in enumerate(feature_schema.features):
        if feature.type == "image":
            continue
        if feature.type == "text":
            texts = rows.values[sample_indices, index].tolist()
            skill = _compute_text_skill(texts, labels, groups, len(feature_schema.classes))
        else:
            is_category = feature.categories is not None
            skill = compute_skill(
                is_category, values[:, index], labels, groups, len(feature_schema.classes)
            )
        skills[feature.name] = max(skill, skills.get(feature.name, 0))
    return None if feature_schema.classes else _find_sum(feature_schema, values, labels), skills


def _find_sum(feature_schema: FeatureSchema, values: Floats, labels: Labels) -> _Sum | None:
    def describe(relation: str, names: list[str]) -> _Sum:
        return _Sum(names, f"Together, these columns {relation} '{target}': {format_list(names)}.")

    target, features = feature_schema.target, feature_schema.features
    indices = [
        index
        for index, feature in enumerate(features)
        if feature.type == "number" and not feature.is_missing_indicator
    ]
    near_sum = find_near_sum(values[:, indices], labels)
    parts = [features[indices[index]].name for index in near_sum.parts] if near_sum else []
    if near_sum and near_sum.total is not None:
        # The other parts are ordinary features once the total is gone.
        total = features[indices[near_sum.total]].name
        return _Sum([total], f"'{total}' is about '{target}' plus {format_list(parts)}.")
    if summands := _find_summands(feature_schema, values, labels) or parts:
        return describe("add up to", summands)
    if labels.min() > 0:
        log_values = np.log(np.where(values > 0, values, np.nan))
        if factors := _find_summands(feature_schema, log_values, np.log(labels)):
            return describe("multiply to", factors)
    return None


def _select_leaking_columns(skills: dict[str, float]) -> list[str]:
    """Return the columns with near-perfect skill, and the best other one if it leads widely.

    Several predictive columns indicate an easy problem, but a single dominant one may be a leak.
    """
    leaking_columns = [name for name, skill in skills.items() if skill >= MIN_LEAK_SKILL]
    other_columns = sorted(
        (name for name in skills if name not in leaking_columns), key=lambda name: -skills[name]
    )
    best_skill, second_skill, *_ = [*(skills[name] for name in other_columns), 0, 0]
    is_dominant = best_skill >= MIN_DOMINANT_LEAK_SKILL and 1 - second_skill >= 3 * (1 - best_skill)
    if is_dominant:
        return leaking_columns + other_columns[:1]
    return leaking_columns


def _compute_text_skill(
    texts: list[str], labels: Labels, groups: Ints | None, class_count: int
) -> float:
    """Compute the skill of a literal target in the text: one token per class, or a number.

    A full text model is unsuitable, since it also scores highly on an easy, legitimate problem.
    """
    texts = [text[:MAX_TEXT_CHARACTERS] for text in texts[:MAX_TEXT_ROWS]]
    labels = labels[: len(texts)]
    groups = None if groups is None else groups[: len(texts)]
    if class_count:
        return compute_skill(True, _match_class_tokens(texts, labels), labels, groups, class_count)
    numbers = [re.findall(NUMBER_PATTERN, text.replace(",", "")) or ["nan"] for text in texts]
    columns = (np.array([float(row[index]) for row in numbers]) for index in (0, -1))
    return max(compute_skill(False, column, labels, groups, 0) for column in columns)


def _match_class_tokens(texts: list[str], labels: Labels) -> Floats:
    """Select each class's token with the best F1. Return the highest token rank in each text."""
    token_sets = [_split_tokens(text) for text in texts]
    token_counts = Counter(token for tokens in token_sets for token in tokens)
    best_tokens = []
    for label in np.unique(labels):
        class_rows = np.flatnonzero(labels == label)
        hit_counts = Counter(token for row in class_rows for token in token_sets[row])
        f1_scores = [
            (2 * hit_count / (token_counts[token] + len(class_rows)), token)
            for token, hit_count in hit_counts.items()
        ]
        best_tokens.append(max(f1_scores, default=(0.0, "")))
    ranks = {token: rank for rank, (_, token) in enumerate(sorted(best_tokens))}
    best_ranks = [
        max((ranks.get(token, -1) for token in tokens), default=-1) for tokens in token_sets
    ]
    return np.array(best_ranks, dtype=float)


def _split_tokens(text: str) -> set[str]:
    """Return the words, plus character bigrams of non-ASCII words, which may lack spaces."""
    words = re.findall(WORD_PATTERN, text.casefold())
    pairs = {a + b for word in words if not word.isascii() for a, b in pairwise(word)}
    return {*words, *pairs}


def compute_skill(
    is_category: bool, column: Floats, labels: Labels, groups: Ints | None, class_count: int
) -> float:
    """Return the R², or the chance-adjusted balanced accuracy, of predicting from one column.

    Each row is predicted from the rows of other groups in its bin.
    """
    bins = _assign_bins(is_category, column)
    group_bins = None if groups is None else pd.factorize(groups * (bins.max() + 1) + bins)[0]

    def sum_over_other_groups(values: Floats) -> Floats:
        group_sums = values if group_bins is None else np.bincount(group_bins, values)[group_bins]
        return np.asarray(np.bincount(bins, values)[bins] - group_sums)

    if class_count:
        class_counts = np.bincount(labels)
        # A running maximum, since an array (classes, rows) takes gigabytes with many classes.
        max_fractions, predictions = np.full(len(labels), -np.inf), np.zeros_like(labels)
        for class_index, row_count in enumerate(class_counts):
            fractions = sum_over_other_groups((labels == class_index) / max(row_count, 1))
            predictions[fractions > max_fractions] = class_index
            np.maximum(max_fractions, fractions, out=max_fractions)
        is_correct = predictions == labels
        recalls = (np.bincount(labels, is_correct) / np.maximum(class_counts, 1))[class_counts >= 5]
        return float((recalls.sum() - 1) / (len(recalls) - 1)) if len(recalls) > 1 else 0
    if np.ptp(labels) == 0:
        return 0
    standardized_labels = (labels - labels.mean()) / labels.std()
    bin_means = sum_over_other_groups(standardized_labels) / np.maximum(
        sum_over_other_groups(np.ones(len(bins))), 1
    )
    linear_r2 = 0.0
    if not is_category and np.ptp(column) > 0:
        # Binning loses resolution in a long tail, which a linear fit retains.
        linear_r2 = np.corrcoef(column / np.abs(column).max(), standardized_labels)[0, 1] ** 2
    return float(max(1 - np.mean((standardized_labels - bin_means) ** 2), linear_r2))


def _assign_bins(is_category: bool, column: Floats) -> Ints:
    unique_values, codes, value_counts = np.unique(column, return_inverse=True, return_counts=True)
    bin_count = max(1, min(MAX_BINS, len(column) // 8))
    if is_category or len(unique_values) <= bin_count:
        return codes
    edges = np.unique(np.repeat(unique_values, value_counts)[:: len(column) // bin_count])
    # A frequent value, such as zero or NaN, gets a separate bin.
    is_common = value_counts > len(column) / bin_count
    return np.asarray((2 * edges.searchsorted(unique_values, "right") - is_common)[codes])


def _find_summands(feature_schema: FeatureSchema, values: Floats, labels: Labels) -> list[str]:
    """Return a few columns whose sum or difference approximates the target.

    Any other weighted sum must equal the target exactly.
    """
    numeric_indices = [
        index for index, feature in enumerate(feature_schema.features) if feature.type == "number"
    ]
    numeric_indices = [
        index for index in numeric_indices if np.isnan(values[:, index]).mean() < 0.1
    ]
    is_complete = ~np.isnan(values[:, numeric_indices]).any(axis=1)
    if not 2 <= len(numeric_indices) <= min(MAX_SUMMED_COLUMNS, is_complete.sum() / 3):
        return []
    columns = np.column_stack([values[is_complete][:, numeric_indices], labels[is_complete]])
    columns -= columns.mean(axis=0)
    scales = np.abs(columns).max(axis=0)
    columns /= np.where(scales > 0, scales, 1)
    terms, target = columns[:, :-1], columns[:, -1]
    weights = np.linalg.lstsq(terms, target)[0]
    residual_norm = np.linalg.norm(target - terms @ weights)
    is_exact = residual_norm < 1e-7 * np.linalg.norm(target)
    is_used = np.abs(weights) * np.linalg.norm(terms, axis=0) > max(residual_norm, 1e-6)
    factors = np.abs(weights[is_used]) * scales[-1] / scales[:-1][is_used]
    is_unweighted_sum = residual_norm < 0.03 * np.linalg.norm(target) and np.all(
        np.abs(factors - 1) < 0.05
    )
    if not (is_exact or is_unweighted_sum) or not 2 <= is_used.sum() <= MAX_SUMMANDS:
        return []
    return [feature_schema.features[index].name for index in np.array(numeric_indices)[is_used]]
