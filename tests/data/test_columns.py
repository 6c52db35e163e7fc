import numpy as np
import pandas as pd
import pytest

from tests.support import (
    get_findings,
    make_classification_frame,
    make_regression_frame,
    prepare_frame,
)

RNG = np.random.default_rng(1)
NOISE, FLIP_MASK = RNG.normal(size=1000), RNG.random(1000) < 0.03


@pytest.mark.parametrize(
    ("values", "expected_task"),
    [
        (np.arange(300) % 7 + 3, "classification"),
        (np.arange(300) % 2 + 0.5, "classification"),
        (np.arange(300) % 26, "classification"),
        (np.arange(300) % 26 + 18, "regression"),
        (RNG.poisson(9, 300), "regression"),
        (NOISE[:300], "regression"),
    ],
)
def test_task_is_inferred_from_target(values, expected_task):
    assert (
        prepare_frame(make_classification_frame().assign(label=values * 1.0)).rule.task
        == expected_task
    )


def test_task_can_be_overridden():
    frame = make_classification_frame().assign(label=np.arange(300) % 7 * 1.0)
    assert prepare_frame(frame, task="regression").unsealed.feature_schema.classes == []


def test_monotonic_transforms_of_target_are_excluded():
    frame = make_regression_frame()
    result = prepare_frame(
        frame.assign(celsius=frame.label * 1.8 + 32, inverse=np.exp(-frame.label))
    )
    assert get_findings(result) == {"target_copies": ["celsius", "inverse"]}


def test_columns_that_sum_to_target_are_reported_first_with_suggested_spec():
    frame = make_regression_frame(1000).assign(row=np.arange(1000.0))
    first_finding = prepare_frame(frame.assign(label=frame.a - frame.d), exclude=["e"]).findings[0]
    assert (first_finding.code, first_finding.columns) == ("columns_sum_to_target", ["a", "d"])
    assert first_finding.spec == {"dataset": "d", "target": "label", "exclude": ["e", "a", "d"]}


@pytest.mark.parametrize(
    ("make_frame", "make_leaking_column"),
    [
        (make_regression_frame, lambda y: y + 0.25 * y.std() * NOISE),
        (make_regression_frame, lambda y: np.exp(y).mask(FLIP_MASK)),
        (make_classification_frame, lambda y: y.mask(FLIP_MASK, "class 0")),
        (make_classification_frame, lambda y: y.str[-1].astype(float) + 0.1 * NOISE),
        (
            lambda row_count: make_classification_frame(row_count, 2),
            lambda y: pd.Series(NOISE).mask(y == "class 1"),
        ),
    ],
)
def test_near_target_leakage_is_reported_and_column_is_kept(make_frame, make_leaking_column):
    frame = make_frame(1000)
    result = prepare_frame(frame.assign(leak=make_leaking_column(frame.label)))
    findings = get_findings(result)
    findings.pop("missing_values", None)
    assert findings == {"column_gives_target_away": ["leak"]}
    assert "leak" in result.unsealed.feature_schema.columns


def test_target_leakage_is_distinguished_from_group_attribute():
    subject = np.arange(1000) // 40
    label = NOISE[subject] + 0.1 * NOISE
    frame = make_regression_frame(1000).assign(
        subject=subject * 1.0, age=subject * 7 % 25 + 0.5, label=label
    )
    result = prepare_frame(frame.assign(leak=label + 0.3 * NOISE[::-1]))
    assert get_findings(result)["column_gives_target_away"] == ["leak"]


def test_low_noise_problem_is_not_reported_as_leakage():
    frame = make_regression_frame(1000)
    assert not prepare_frame(
        frame.assign(label=3 * frame.a + 2 * frame.b - 2.5 * frame.c + 0.1 * NOISE)
    ).findings


def test_date_column_yields_trend_and_cyclic_features():
    timestamps = pd.Timestamp("2020-01-06") + pd.to_timedelta(RNG.permutation(300) * 6, "h")
    feature_schema = prepare_frame(
        make_classification_frame().assign(when=timestamps), features=["when"]
    ).unsealed.feature_schema
    assert [feature_schema.get_feature_name(feature) for feature in feature_schema.features][
        ::2
    ] == [
        "when",
        "when (day, cos)",
        "when (week, cos)",
    ]
    values = feature_schema.encode({"when": pd.to_datetime(["1970-01-02 06:00", None])}, {})[0]
    assert values[0, :3].tolist() == [1.25, 1, 0]
    assert np.isnan(values[1]).all()


def test_duplicate_rows_cause_no_false_target_leakage():
    frame = pd.concat([make_regression_frame(50)] * 6, ignore_index=True).assign(id=range(300))
    result = prepare_frame(frame.assign(doubled=2 * frame.label))
    assert list(result.unsealed.feature_schema.columns) == list("abcde")
    assert get_findings(result)["target_copies"] == ["doubled"]


def test_frequently_missing_number_gets_indicator():
    frame = make_classification_frame()
    frame.loc[::4, "a"], frame.loc[:1, "b"] = np.nan, np.nan
    rows = prepare_frame(frame).unsealed
    names = [
        rows.feature_schema.get_feature_name(feature) for feature in rows.feature_schema.features
    ]
    assert names == ["a", "a = (missing)", *"bcde"]
    assert np.array_equal(rows.values[:, 1], np.isnan(rows.values[:, 0]))


def test_split_column_is_excluded_from_features():
    result = prepare_frame(
        make_classification_frame().assign(split=["Train", "Train", "test"] * 100)
    )
    assert get_findings(result)["split_columns"] == ["split"]


def test_columns_whose_product_is_target_are_reported():
    area, price, unrelated = np.random.default_rng(0).lognormal(size=(3, 300))
    frame = pd.DataFrame({"area": area, "price": price, "other": unrelated, "label": area * price})
    assert get_findings(prepare_frame(frame))["columns_sum_to_target"] == ["area", "price"]
