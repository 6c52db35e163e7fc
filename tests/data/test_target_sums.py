import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from tests.support import get_findings, prepare_frame


def make_bill_frame(seed=0, row_count=800):
    generator = np.random.default_rng(seed)
    fare = generator.gamma(2, 7, row_count).round(1)
    tolls = 5.76 * (generator.random(row_count) < 0.15)
    tip = (0.2 * fare * generator.uniform(0.3, 1.7, row_count)).round(2)
    total = fare + tolls + tip + generator.choice([0.3, 0.8, 1.3], row_count)
    distance = fare / 3 * generator.lognormal(0, 0.2, row_count)
    return pd.DataFrame(
        {"distance": distance, "fare": fare, "tolls": tolls, "total": total.round(), "label": tip}
    )


@pytest.mark.parametrize("missing_cells", ["none", "unknown", "zeros"])
def test_total_that_includes_the_target_is_reported_with_the_score_without_it(missing_cells):
    frame = make_bill_frame()
    best_score = r2_score(frame.label, 0.2 * frame.fare)
    if missing_cells == "unknown":
        is_missing = np.random.default_rng(1).random((len(frame), 2)) < 0.15
        frame[["tolls", "total"]] = frame[["tolls", "total"]].mask(is_missing)
    elif missing_cells == "zeros":
        frame["tolls"] = frame.tolls.replace(0, np.nan)
    finding = prepare_frame(frame).findings[0]
    assert (finding.code, finding.columns) == ("columns_sum_to_target", ["total"])
    assert finding.spec["exclude"] == ["total"]
    assert finding.cv_score_without_columns == pytest.approx(best_score, abs=0.08)
    assert f"R² {finding.cv_score_without_columns:.2f}" in finding.message


def test_parts_that_nearly_add_up_to_the_target_are_reported():
    frame = make_bill_frame().rename(columns={"label": "tip", "total": "label"})
    assert get_findings(prepare_frame(frame))["columns_sum_to_target"] == ["fare", "tolls", "tip"]


@pytest.mark.parametrize("seed", range(5))
def test_total_that_omits_the_target_is_not_reported(seed):
    frame = make_bill_frame(seed)
    result = prepare_frame(frame.assign(total=(frame.fare + frame.tolls).round()))
    assert "columns_sum_to_target" not in get_findings(result)
