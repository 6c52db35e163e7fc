"""Warnings about rows that are unlike the training rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout_core.serving.drift import detect_drift
from heldout_core.serving.inputs import parse_columns
from heldout_core.serving.profile import Profile
from tests import support


def make_customer_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "income": rng.lognormal(10, 1, row_count),
            "temperature": rng.normal(15, 5, row_count),
            "claims": rng.exponential(size=row_count) * (rng.random(row_count) < 0.1),
            "rating": np.where(rng.random(row_count) < 0.3, np.nan, rng.normal(size=row_count)),
            "city": rng.choice(["Oslo", "Lima", "Pune"], row_count),
            "shop": [f"shop {number}" for number in rng.zipf(2, row_count)],
            "joined": pd.Timestamp("2020")
            + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
            "label": rng.normal(size=row_count),
        }
    )


@pytest.fixture(scope="module")
def list_warnings():
    rows = support.prepare_frame(make_customer_frame(1000, seed=0)).unsealed
    profile, schema = Profile.fit(rows), rows.feature_schema
    return lambda frame: detect_drift(profile, schema, parse_columns(schema, dict(frame), "rows"))


@given(row_count=st.sampled_from([1, 2, 3, 10, 100, 3000]), seed=st.integers(1, 1000))
def test_rows_from_the_same_source_give_no_warning(list_warnings, row_count, seed):
    assert list_warnings(make_customer_frame(row_count, seed)) == []


@pytest.mark.parametrize(
    ("row_count", "column", "change", "message"),
    [
        (1, "city", lambda _: "Atlantis", "unseen categories in 1 of 1 row: 'Atlantis'"),
        (50, "shop", lambda cells: cells + " east", "unseen categories in 50 of 50 rows"),
        (1, "temperature", lambda _: -500.0, "far out of range in 1 of 1 row: row 1 has -500,"),
        (50, "temperature", lambda cells: cells + 273, "far out of range in 50 of 50 rows"),
        (1, "joined", lambda _: pd.Timestamp("1970"), "row 1 has 1970-01-01"),
        (10, "income", lambda _: np.nan, "is empty in 10 of 10 rows, but was in 0%"),
        (50, "rating", lambda _: np.nan, "is empty in 50 of 50 rows"),
        (10, "city", lambda _: None, "is empty"),
        (20, "income", lambda cells: cells / 1000, "may have changed its unit"),
        (2000, "income", lambda cells: cells * 12, "may have changed its unit"),
    ],
)
def test_changed_column_gives_one_warning(list_warnings, row_count, column, change, message):
    frame = make_customer_frame(row_count, seed=1)
    [warning] = list_warnings(frame.assign(**{column: change(frame[column])}))
    assert warning.startswith(f"Column '{column}' ")
    assert message in warning


def test_later_dates_and_variants_of_one_row_give_no_warning(list_warnings):
    frame = make_customer_frame(200, seed=1)
    assert list_warnings(frame.assign(joined=frame.joined + pd.Timedelta(days=900))) == []
    assert list_warnings(frame.assign(income=frame.income.max())) == []
