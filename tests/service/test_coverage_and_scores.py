"""`coverage`, drift warnings and scores agree in HTTP, the client, the export and the command."""

import io
import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from heldout import Client, Refused, load_model
from heldout.cli import app
from tests import support

FRAMES = {
    "ranges": support.make_regression_frame(700, seed=19),
    "sets": support.make_classification_frame(700, seed=19),
}
STUDIES = [{"kind": "train", "model": {"family": "linear"}}]


@pytest.mark.parametrize("output", FRAMES)
def test_interfaces_agree(api, tmp_path, output):
    frame, rows, path = FRAMES[output][:500], FRAMES[output][500:], tmp_path / "later.csv"
    rows.to_csv(path, index=False)
    with Client(str(api.base_url)) as client:
        run = client.run(frame, "label", studies=STUDIES)
        for method in run.predict, run.score, run.best_model().score:
            with pytest.raises(Refused):
                method(rows)
        served = run.evaluate().champion
        exported = load_model(served.export(tmp_path / "model"))
        table, scores = run.predict(rows, coverage=0.9), run.score(rows)
        pd.testing.assert_frame_equal(table, exported.predict(rows, coverage=0.9))
        pd.testing.assert_frame_equal(scores, exported.score(path))
        for model in served, exported:
            with pytest.warns(UserWarning, match="'a' is far out of range") as caught:
                model.predict(rows[:1].assign(a=1e6))
            assert caught[0].filename == __file__
        with pytest.raises(Refused, match="coverage"):
            run.predict(rows, coverage=90)
        with pytest.raises(Refused, match="No row is left"):
            run.score(frame)

    def run_command(command, *options):
        arguments = [command, run.id, str(path), "--url", str(api.base_url), *options]
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    printed = pd.read_csv(
        io.StringIO(run_command("predict", "--coverage", "0.9")),
        converters={"prediction_set": json.loads},
    )
    pd.testing.assert_frame_equal(printed, table.reset_index(drop=True))
    assert "200 rows" in run_command("score")
    response = api.post(f"/v1/models/{served.id}/scores", json={"rows": rows.to_dict("records")})
    for answer in response.json(), json.loads(run_command("score", "--json")):
        pd.testing.assert_frame_equal(pd.DataFrame(answer["rows"]), scores)
