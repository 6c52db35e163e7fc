"""Cells keep their training meaning through HTTP, the client, an export and the command."""

import io
import subprocess

import numpy as np
import pandas as pd
import pytest

from heldout import Client, Refused, load_model
from tests import support

LINEAR = [{"kind": "train", "model": {"family": "linear", "C": 1e6}}]
NEW_ROWS = "income;version;temperature\n2.500;1.10;10\n;;\n3.100;1.1;#DIV/0!\n"


@pytest.fixture(scope="module")
def client(api):
    with Client(str(api.base_url)) as client:
        yield client


def write_german_file(path, seed, versions):
    """y = income / 10 + 50 [version is 1.10] + 2 temperature. Some temperatures are -999."""
    generator = np.random.default_rng(seed)
    incomes, temperatures = generator.integers(1000, 9000, 200), generator.integers(0, 30, 200)
    version = generator.choice(versions, 200)
    frame = pd.DataFrame(
        {
            "income": [f"{income:,}".replace(",", ".") for income in incomes],
            "version": version,
            "temperature": np.where(generator.random(200) < 0.02, -999, temperatures),
            "y": incomes / 10 + 50 * (version == "1.10") + 2 * temperatures,
        }
    )
    frame.to_csv(path, index=False, sep=";", decimal=",")
    return path


def test_test_rows_and_new_rows_follow_the_training_file(client, api, tmp_path):
    train = write_german_file(tmp_path / "train.csv", 1601, ["1.1", "1.10", "beta", "rc"])
    test = write_german_file(tmp_path / "test.csv", 1602, ["1.1", "1.10"])
    run = client.run(train, "y", split={"test_dataset": test}, studies=LINEAR)
    evaluation = run.evaluate()
    assert evaluation.table().test_rmse[0] < 5
    served, path = evaluation.champion, tmp_path / "new.csv"
    path.write_text(NEW_ROWS)
    exported = load_model(served.export(tmp_path / "model"))
    with pytest.warns(UserWarning, match="'temperature', 1 error cell"):
        expected = served.predict(path).prediction.tolist()
    assert len(expected) == 3
    assert expected[0] == pytest.approx(320, abs=2)
    with pytest.warns(UserWarning, match="'temperature', 1 error cell"):
        assert exported.predict(path).tolist() == expected
    rows = [
        {"income": "2.500", "version": "1.10", "temperature": 10},
        {},
        {"income": 3100, "version": "1.1", "temperature": -999},
    ]
    response = api.post(f"/v1/models/{served.id}/predictions", json={"rows": rows})
    assert response.json()["predictions"] == pytest.approx(expected)
    assert served.predict(pd.DataFrame(rows)).prediction.tolist() == pytest.approx(expected)
    environment = support.build_environment(tmp_path / "home", url=api.base_url)
    command = [support.HELDOUT, "predict", run.id, path]
    result = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert pd.read_csv(io.BytesIO(result.stdout)).prediction.tolist() == pytest.approx(expected)
    assert b"error cell" in result.stderr


def test_mismatched_test_labels_are_refused_at_submission(client):
    frame = support.make_classification_frame(80, seed=1603)
    test = frame[60:].assign(label=frame.label[60:] + ".")
    with pytest.raises(Refused, match=r"no training row has: 'class \d\.'"):
        client.run(frame[:60], "label", split={"test_dataset": test}, studies=LINEAR)


def test_mixed_type_column_keeps_the_other_dtypes(client):
    frame = pd.DataFrame(
        {
            "zip": pd.Categorical([101, 111, 101]),
            "size": [1.5, "?", 2],
            "count": [1, "2", 3],
            "grade": pd.Categorical([1, "a", 1]),
            "band": pd.cut([1, 2, 3], 2),
            "ratio": [1.5, np.inf, 2.5],
        }
    )
    columns = client.upload(frame)["columns"]
    assert [(column["type"], column["missing"]) for column in columns] == [
        ("category", 0),
        ("number", 1),
        ("number", 0),
        ("category", 0),
        ("category", 0),
        ("number", 1),
    ]
