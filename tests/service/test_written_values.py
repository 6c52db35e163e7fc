"""Prediction rows are parsed with the formats of the training file."""

import numpy as np
import pandas as pd
import pytest

from heldout import load_model


@pytest.mark.parametrize(
    ("date_format", "ambiguous_date"), [("%d/%m/%Y", "01/06/2024"), ("%m/%d/%Y", "06/01/2024")]
)
def test_dates_and_booleans_follow_the_training_file(api, tmp_path, date_format, ambiguous_date):
    generator = np.random.default_rng(0)
    days, member = generator.permutation(300), generator.choice(["Yes", "No"], 300)
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime(date_format)
    frame = pd.DataFrame({"day": dates, "member": member, "y": days + 50.5 * (member == "Yes")})
    studies = [{"kind": "train", "model": {"family": "linear", "C": 1e6}}]
    path, _ = api.run({"dataset": api.upload(frame), "target": "y", "studies": studies})
    model_path, june_first = f"/v1/models/{api.evaluate(path)['champion']}", 152

    def request_predictions(**request):
        return (
            api.post(f"{model_path}/predictions", **request)
            .raise_for_status()
            .json()["predictions"]
        )

    rows = [{"day": ambiguous_date, "member": value} for value in (True, False)]
    expected = pytest.approx([june_first + 50.5, june_first], abs=0.1)
    assert request_predictions(json={"rows": rows}) == expected
    assert (
        request_predictions(files={"file": pd.DataFrame(rows).to_csv(index=False).encode()})
        == expected
    )
    (export_file := tmp_path / "model").write_bytes(api.get(f"{model_path}/export").content)
    assert load_model(export_file).predict(rows).tolist() == expected
    # A file with an unambiguous day and month order overrides the training format.
    unambiguous_csv = "day,member\n13/06/2024,No\n01/06/2024,No\n"
    assert request_predictions(files={"file": unambiguous_csv.encode()}) == pytest.approx(
        [164, june_first], abs=0.1
    )
