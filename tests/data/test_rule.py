from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import SamplingSpec
from tests.support import (
    get_findings,
    make_classification_frame,
    make_regression_frame,
    prepare_frame,
)

ROW_INDICES = np.arange(300)
SUBJECTS = np.random.default_rng(0).integers(40, size=300)
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(ROW_INDICES // 2, "D")


def list_all_parts(result):
    """Return a fold's training, early-stopping and scored row numbers, then validation and test."""
    indices = SamplingSpec(seed=1, folds=3, fold=2, uses_stopping_split=True).draw_indices(
        result.unsealed
    )
    return [
        result.parts[0][part] for part in (indices.train, indices.stopping, indices.scored)
    ] + result.parts[1:]


@pytest.mark.parametrize("make_frame", [make_classification_frame, make_regression_frame])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("subject#", SUBJECTS * 1.0),
        ("PatientID", SUBJECTS * 1013.0),
        ("user", [f"name {chr(65 + subject)}" for subject in SUBJECTS]),
        ("device_id", SUBJECTS * 1.0),
        ("患者编号", SUBJECTS * 1.0),
        ("who", [f"P{subject:03}" for subject in SUBJECTS]),
    ],
)
def test_repeated_identifier_is_inferred_as_the_group_column(make_frame, name, values):
    result = prepare_frame(make_frame().assign(**{name: values}))
    assert (
        get_findings(result)["split_by_group"]
        == get_findings(result)["identifier_columns"]
        == [name]
    )
    assert sum(len(set(SUBJECTS[part])) for part in list_all_parts(result)) == 40
    assert list(map(len, result.parts)) == pytest.approx([210, 45, 45], abs=8)


def test_consecutive_rows_with_constant_attributes_are_grouped_under_any_column_name():
    frame = make_regression_frame().assign(
        x=ROW_INDICES // 10 * 1.0, sex=ROW_INDICES // 10 % 2 * 1.0
    )
    assert prepare_frame(frame).rule.spec.group == "x"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", SUBJECTS + 20.0),
        ("age", np.sort(SUBJECTS) + 20.0),
        ("number of visits", SUBJECTS * 1.0),
        ("acid", SUBJECTS * 1.0),
        ("type_id", SUBJECTS % 4 * 1.0),
        ("subject", np.array(["maths", "art", "law"])[SUBJECTS % 3]),
        ("customer age", SUBJECTS * 1.0),
    ],
)
def test_measurements_and_small_code_lists_stay_features(name, values):
    result = prepare_frame(make_classification_frame().assign(**{name: values}))
    assert (get_findings(result), name in result.unsealed.feature_schema.columns) == ({}, True)


def test_outer_nested_identifier_is_the_group_and_null_disables_grouping():
    frame = make_classification_frame().assign(
        page_id=ROW_INDICES // 3 * 1.0, book_id=ROW_INDICES // 15 * 1.0
    )
    assert prepare_frame(frame).rule.spec.group == "book_id"
    assert prepare_frame(frame, split={"group": None}).unsealed.groups is None


def test_five_groups_split_into_three_parts_and_two_groups_are_rejected():
    result = prepare_frame(
        make_regression_frame().assign(site=ROW_INDICES % 5 * 1.0), split={"group": "site"}
    )
    assert list(map(len, result.parts)) == [180, 60, 60]
    with pytest.raises(InvalidInput, match="too few groups"):
        prepare_frame(
            make_regression_frame().assign(site=ROW_INDICES % 2 * 1.0), split={"group": "site"}
        )


def test_duplicates_across_subjects_merge_their_groups():
    frame = pd.concat([make_classification_frame()[:290], make_classification_frame()[:10]]).assign(
        subject=ROW_INDICES // 3 * 1.0
    )
    assert sum(len(set(frame.a.iloc[part])) for part in list_all_parts(prepare_frame(frame))) == 290


@pytest.mark.parametrize("days", [DAYS, DAYS[::-1]], ids=["oldest first", "newest first"])
def test_a_table_sorted_by_date_splits_by_time(days):
    result = prepare_frame(make_regression_frame().assign(when=days))
    assert get_findings(result)["split_by_time"] == ["when"]
    time_ranges = [(days[part].min(), days[part].max()) for part in list_all_parts(result)]
    assert all(earlier[1] < later[0] for earlier, later in pairwise(time_ranges))
    assert {
        feature.cycle
        for feature in result.unsealed.feature_schema.features
        if feature.name == "when"
    } == {"week"}


def test_unsorted_dates_split_by_time_only_if_split_time_is_set():
    frame = make_regression_frame().assign(when=DAYS).sample(frac=1, random_state=0)
    assert "not_split_by_time" in get_findings(prepare_frame(frame))
    frame.iloc[:4, -1] = None
    result = prepare_frame(frame, split={"time": "WHEN"})
    assert sum(map(len, result.parts)) == 296
    assert "4 rows have no 'when'" in result.findings[1].message


def test_split_by_group_and_time_drops_rows_and_reports_a_finding():
    result = prepare_frame(make_regression_frame().assign(when=DAYS, subject=SUBJECTS * 1.0))
    train, validation, test = result.parts
    assert DAYS[train].max() < DAYS[validation].min() <= DAYS[validation].max() < DAYS[test].min()
    assert sum(len(set(SUBJECTS[part])) for part in result.parts) == len(
        set(SUBJECTS[np.hstack(result.parts)])
    )
    assert "rows_between_parts" in get_findings(result)


@pytest.mark.parametrize("question_count", [4, 8, 14])
def test_correlated_survey_rows_are_equal_by_chance_and_split_independently(question_count):
    generator = np.random.default_rng(0)
    latent_factor = generator.normal(size=(1500, 1))
    cells = np.digitize(
        latent_factor + 0.3 * generator.normal(size=(1500, question_count + 1)), [-0.5, 0.5]
    )
    frame = pd.DataFrame(
        cells, columns=[*map("q{}".format, range(question_count)), "label"], dtype=float
    )
    result = prepare_frame(frame)
    assert "equal_by_chance" in get_findings(result)
    assert list(map(len, result.parts)) == [1050, 225, 225]


def test_modal_row_is_split_independently_and_true_duplicates_are_grouped():
    frame = pd.concat(
        [
            make_classification_frame(),
            make_classification_frame()[:60],
            *[make_classification_frame()[299:]] * 150,
        ]
    )
    result = prepare_frame(frame)
    assert list(map(len, result.parts)) == pytest.approx([357, 76, 77], abs=2)
    assert sum(len(set(frame.a.iloc[part])) for part in result.parts) == 300 + 2


def test_duplicates_of_an_oversampled_class_stay_in_one_part():
    frame = make_classification_frame(classes=2)
    frame = pd.concat(
        [frame[frame.label == "class 0"], *[frame[frame.label == "class 1"][:8]] * 19]
    )
    assert (
        sum(len(set(frame.a.iloc[part])) for part in prepare_frame(frame).parts)
        == frame.a.nunique()
    )


def test_rows_sorted_by_class_are_shuffled_and_stratified():
    frame = make_classification_frame().sort_values("label")
    for part in prepare_frame(frame).parts:
        assert frame.label.iloc[part].value_counts().tolist() == pytest.approx(
            [len(part) / 3] * 3, abs=2
        )
        assert not frame.label.iloc[part].is_monotonic_increasing


def test_test_dataset_columns_match_by_name_and_its_duplicates_are_reported():
    frame = make_classification_frame().assign(colour=["1", "2", "red"] * 100)
    test = pd.concat(
        [make_classification_frame(40, seed=1).assign(colour=2.0), frame[1:30:3].assign(colour=2.0)]
    )
    result = prepare_frame(frame, test.rename(columns=str.upper).iloc[:, ::-1])
    assert list(map(len, result.parts)) == [255, 45, 50]
    assert result.sealed.values.tolist() == test[[*"abcde"]].assign(colour=1).to_numpy().tolist()
    assert "10 of 50 test rows equal" in result.findings[-1].message


def test_duplicates_that_differ_only_in_a_unique_column_stay_in_one_part():
    load_times = np.random.default_rng(0).random(600)
    frame = pd.concat([make_classification_frame(300)] * 2).assign(loaded=load_times)
    result = prepare_frame(frame, exclude=["loaded"])
    assert "copies_together" in get_findings(result)
    train, validation, test = (set(part % 300) for part in result.parts)
    assert not train & (validation | test)


@pytest.mark.parametrize(
    ("name", "values", "is_split_by_time"),
    [
        ("logged", 1.7e9 + 60 * np.arange(300), True),
        ("eventTimestamp", np.arange(300.0) ** 1.5, True),
        ("Year", 1990.0 + np.arange(300) // 10, True),
        ("Year", 1990.0 + np.arange(300) % 30, False),
        ("weight", np.arange(300.0) ** 1.5, False),
    ],
)
def test_sorted_numeric_time_column_splits_by_time(name, values, is_split_by_time):
    result = prepare_frame(make_regression_frame().assign(**{name: values}))
    assert result.rule.spec.time == (name if is_split_by_time else None)
    assert (result.parts[0].max() < result.parts[2].min()) == is_split_by_time
