"""Cyclic features use local times. Splits and row hashes use instants."""

import json
import shutil
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from heldout import Client, load_model
from heldout_core.data.identity import identify_table
from heldout_core.readers.files import read_file
from heldout_core.services.datasets import format_fingerprint
from tests import support

LINEAR = [{"kind": "train", "model": {"family": "linear"}}]
PEAK_AND_TROUGH = pd.to_datetime(["2023-06-05 06:00", "2023-06-05 18:00"])
EXPECTED = pytest.approx([70, 30], abs=1)


@pytest.fixture(scope="module")
def client(api):
    with Client(str(api.base_url)) as client:
        yield client


def make_daily_frame(seed, offsets=None, row_count=200):
    """`y` follows the local hour of `time`."""
    generator = np.random.default_rng(seed)
    hours = generator.choice(60 * 24, row_count, replace=False)
    times = pd.Timestamp("2023-05-01") + pd.to_timedelta(hours, "h")
    if offsets:
        times = times.strftime("%Y-%m-%dT%H:%M:%S") + generator.choice(offsets, row_count)
    y = 50 + 20 * np.sin(hours / 24 * 2 * np.pi) + generator.normal(0, 0.3, row_count)
    return pd.DataFrame({"time": times, "y": y})


def get_predictors(run, tmp_path):
    """One function for each way to predict on a column of times."""
    served = run.evaluate().champion
    exported = load_model(served.export(tmp_path / "model"))
    return [
        lambda times: served.predict(pd.DataFrame({"time": times})).prediction.tolist(),
        lambda times: exported.predict(pd.DataFrame({"time": times})).tolist(),
        lambda times: exported.predict([{"time": str(time)} for time in times]).tolist(),
    ]


@pytest.mark.parametrize("parse", [str, datetime.fromisoformat])
def test_mixed_offsets_keep_the_local_hour(client, tmp_path, parse):
    frame = make_daily_frame(1410, ["+09:00", "-05:00", "+05:30"])
    run = client.run(frame.assign(time=frame.time.map(parse)), "y", studies=LINEAR)
    assert run.best_model().row()["validation_r2"] > 0.99
    for predict in get_predictors(run, tmp_path):
        assert (
            predict([parse("2023-06-05T06:00-05:00"), parse("2023-06-05T18:00+09:00")]) == EXPECTED
        )
        with pytest.warns(UserWarning, match="'time' has times whose UTC offset"):
            predict(PEAK_AND_TROUGH.tz_localize("UTC"))


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "UTC"])
def test_new_times_are_read_in_the_training_zone(client, tmp_path, zone):
    frame = make_daily_frame(1411)
    run = client.run(frame.assign(time=frame.time.dt.tz_localize(zone)), "y", studies=LINEAR)
    zoned = PEAK_AND_TROUGH.tz_localize(zone)
    for predict in get_predictors(run, tmp_path):
        assert predict(zoned) == EXPECTED
        assert predict(zoned.tz_convert("UTC" if zone != "UTC" else "Asia/Tokyo")) == predict(zoned)
        with pytest.warns(UserWarning, match=f"'time' has times without a zone.* in {zone}"):
            assert predict(PEAK_AND_TROUGH) == predict(zoned)


def test_zoned_times_keep_the_local_hour_for_a_model_without_zones(client, tmp_path):
    run = client.run(make_daily_frame(1412), "y", studies=LINEAR)
    for predict in get_predictors(run, tmp_path):
        with pytest.warns(UserWarning, match="UTC offset"):
            assert predict(PEAK_AND_TROUGH.tz_localize("Asia/Tokyo")) == predict(PEAK_AND_TROUGH)


@pytest.mark.parametrize("offset", ["+09:00", ""])
def test_test_dataset_keeps_the_local_hour(api, offset):
    train, test = make_daily_frame(1413, ["+09:00"]), make_daily_frame(1414, [offset], 40)
    test.loc[3, "y"] = None
    spec = {"dataset": api.upload(train), "split": {"test_dataset": api.upload(test)}}
    path, results = api.run(spec | {"target": "y", "studies": LINEAR})
    assert api.evaluate(path)["rows"][0]["test_r2"] > 0.99
    codes = [finding["code"] for finding in results["findings"]]
    assert ("time_zones_across_files" in codes) == (not offset)


def test_time_split_orders_by_instant(client):
    frame = make_daily_frame(1415, ["+14:00", "-12:00"])
    run = client.run(frame, "y", studies=LINEAR, split={"time": "time"})
    ranks = pd.to_datetime(frame.time, utc=True).rank(method="dense")
    validation = ranks[run.best_model().validation_predictions().row - 1]
    assert ranks.between(validation.min(), validation.max()).sum() == len(validation)


def test_zoned_table_keeps_its_format_1_fingerprint_and_row_hashes(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests" / "homes" / "format-1.tar.xz", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    dataset, content = expected["datasets"]["sales"], (tmp_path / "inputs/sales.csv").read_bytes()
    identity = identify_table(read_file(content)[0].frame, 0)
    stored = expected["responses"]["alice"][f"/v1/datasets/{dataset}"]
    assert format_fingerprint(identity.fingerprint) == stored["fingerprint"]
    with support.open_backend(tmp_path / "home") as backend:
        assert identity.rows.tolist() == backend.files.load_row_ids(dataset).tolist()
    command = [support.HELDOUT, "api", "--port", "0"]
    with (
        support.start_process(command, support.build_environment(tmp_path / "home")) as server,
        support.connect_api(server) as api,
    ):
        api.headers["Authorization"] = f"Bearer {expected['tokens']['alice']}"
        assert len(api.get_json(f"/v1/datasets/{api.upload(content)}/ledger")["looks"]) == 1
