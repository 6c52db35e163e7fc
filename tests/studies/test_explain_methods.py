"""The parts of `explain` that need no model: segments, label issues and similar columns."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from heldout_core.fitting.predictions import Predictions
from heldout_core.readers.table import Table
from heldout_core.studies.explain.association import group_similar_columns, rank_columns
from heldout_core.studies.explain.grouping import MAX_VALUES, label_values
from heldout_core.studies.explain.label_issues import find_label_issues
from heldout_core.studies.explain.segments import find_segments
from heldout_core.studies.explain.variables import list_columns
from tests.support import prepare_frame


def make_frame(row_count, seed=0):
    generator = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": generator.integers(18, 80, row_count).astype(float),
            "rooms": generator.integers(1, 6, row_count).astype(float),
            "income": np.where(
                generator.random(row_count) < 0.15, np.nan, generator.random(row_count)
            ),
            "region": generator.choice(["east", "north", "south", "west"], row_count),
            "day": np.datetime64("2024-01-01", "us")
            + generator.integers(0, 200 * 24, row_count) * np.timedelta64(1, "h"),
            "label": generator.normal(size=row_count),
        }
    )


def find_zero_prediction_segments(frame, seed=0, **spec):
    """Return the segments of a model that predicts 0, and the frame's rows in their order."""
    prepared = prepare_frame(frame, **{"split": {"time": None, "group": None}} | spec)
    rows = prepared.unsealed
    predictions = Predictions(rows, np.arange(len(rows.labels)), np.zeros(len(rows.labels)))
    columns = list_columns(rows.feature_schema)
    segments = find_segments(columns, predictions, np.random.default_rng(seed))
    return segments, frame.loc[prepared.identities.index - 1]


@pytest.mark.parametrize(
    ("condition", "select_rows"),
    [
        ("region is 'north'", lambda frame: frame.region == "north"),
        ("region is 'east' or 'west'", lambda frame: frame.region.isin(["east", "west"])),
        ("income is missing", lambda frame: frame.income.isna()),
        ("rooms is 3", lambda frame: frame.rooms == 3),
        ("rooms is above 2 and at most 4", lambda frame: frame.rooms.between(3, 4)),
        ("the weekday of day is 'Monday'", lambda frame: frame.day.dt.day_of_week == 0),
        ("the hour of day is at most 5", lambda frame: frame.day.dt.hour <= 5),
        (
            "region is 'south' and rooms is above 3",
            lambda frame: (frame.region == "south") & (frame.rooms > 3),
        ),
    ],
)
def test_planted_segment_is_worded_exactly(condition, select_rows):
    frame = make_frame(3000)
    frame["label"] *= np.where(select_rows(frame), 6, 1)
    [segment], checked = find_zero_prediction_segments(frame)
    assert sorted(segment.condition.split(" and ")) == sorted(condition.split(" and "))
    assert segment.is_member.tolist() == select_rows(checked).tolist()


def test_numeric_threshold_selects_the_rows_that_it_names():
    frame = make_frame(3000)
    frame["label"] *= np.where(frame.age > 65, 4, 1)
    [segment], checked = find_zero_prediction_segments(frame)
    threshold = float(segment.condition.removeprefix("age is above "))
    assert threshold == pytest.approx(65, abs=3)
    assert segment.is_member.tolist() == (checked.age > threshold).tolist()


def test_noise_gives_no_segments():
    for seed in range(20):
        frame = make_frame(800, seed)
        frame["label"] **= 1 + 2 * (seed % 2)
        assert find_zero_prediction_segments(frame, seed)[0] == []


def test_errors_that_are_shared_within_groups_give_no_segments():
    frame = make_frame(30).loc[np.arange(1500) % 30].reset_index(names="patient")
    frame["patient"] = "p" + frame.patient.astype(str)
    frame["label"] += np.random.default_rng(0).normal(0, 0.01, 1500)
    for seed in range(5):
        split = {"group": "patient", "time": None}
        assert find_zero_prediction_segments(frame, seed, split=split)[0] == []


def test_columns_that_stand_in_for_each_other_are_grouped():
    frame = make_frame(600).drop(columns="day")
    frame["log_age"] = -np.log(frame.age)
    frame["region_code"] = frame.region.map({"east": 7.0, "north": 1.0, "south": 9.0, "west": 4.0})
    rows = prepare_frame(frame).unsealed
    groups = group_similar_columns(list_columns(rows.feature_schema), rows, rows.train)
    assert [[column.name for column in group] for group in groups] == [
        ["age", "log_age"],
        ["rooms"],
        ["income"],
        ["region", "region_code"],
    ]


def test_screening_finds_curved_and_categorical_associations():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(500, 200))).add_prefix("x")
    frame = pd.concat([frame, make_frame(500)[["region"]]], axis=1)
    frame = frame.assign(label=frame.x150.abs() + (frame.region == "north"))
    rows = prepare_frame(frame).unsealed
    columns = list_columns(rows.feature_schema)
    ranking = rank_columns(columns, rows, rows.train, rows.labels[rows.train, None])
    assert {column.name for column in ranking[:2]} == {"x150", "region"}


@pytest.mark.parametrize("priors", [[0.5, 0.5], [0.92, 0.08], [0.1] * 10])
@pytest.mark.parametrize("rate", [0.03, 0.15])
def test_planted_label_errors_are_found(priors, rate):
    generator, class_count = np.random.default_rng(0), len(priors)
    classes = generator.choice(class_count, 4000, p=priors)
    scores = 5 * (5 * np.eye(class_count)[classes] + generator.normal(size=(4000, class_count)))
    posteriors = softmax(scores + np.log(priors), axis=1)
    is_planted = generator.random(4000) < rate
    labels = (classes + is_planted * generator.integers(1, class_count, 4000)) % class_count
    outputs = (1 - rate) * posteriors + rate * (1 - posteriors) / (class_count - 1)
    suspects = find_label_issues(outputs, labels)
    assert is_planted[suspects].mean() > 0.95
    assert is_planted[suspects].sum() > 0.9 * is_planted.sum()


@pytest.mark.parametrize("priors", [[0.5, 0.5], [0.98, 0.02], [0.2] * 5])
@pytest.mark.parametrize("overconfidence", [0, 0.3, 5])
def test_random_labels_give_no_issues(priors, overconfidence):
    generator = np.random.default_rng(0)
    scores = np.log(priors) + overconfidence * generator.normal(size=(2000, len(priors)))
    labels = generator.choice(len(priors), 2000, p=priors)
    assert len(find_label_issues(softmax(scores, axis=1), labels)) == 0


def test_regression_outliers_are_judged_by_the_local_error():
    generator = np.random.default_rng(0)
    outputs = np.linspace(1, 100, 2000)
    labels = outputs * (1 + 0.1 * generator.normal(size=2000))
    labels[[50, 1900]] = 40, 950
    assert set(find_label_issues(outputs, labels)) == {50, 1900}
    skewed_noise = generator.lognormal(0, 2, 2000)
    assert len(find_label_issues(np.full(2000, np.median(skewed_noise)), skewed_noise)) == 0


def test_group_values_are_ranges_unless_they_identify_groups():
    table = Table.from_frame(pd.DataFrame({"x": [*np.arange(300.0), np.nan]}))
    ranges = label_values(table, "x", is_identifier=False)
    assert list(ranges[[0, 29, 30, 300]]) == ["0 to 29", "0 to 29", "30 to 59", "(missing)"]
    counts = pd.Series(label_values(table, "x", is_identifier=True)).value_counts()
    assert (counts["7"], counts["(other)"]) == (1, 300 - MAX_VALUES)
