"""The `explain` study in whole runs."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error

from heldout_core.errors import InvalidInput
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets
from heldout_core.services.models import open_model
from heldout_core.services.reports import load_digest
from heldout_core.services.submission import submit_run
from heldout_core.store.records import FitRecord, RunRecord, StudyRecord
from heldout_core.studies.explain import study as explain_study
from heldout_core.studies.run_spec import RunSpec
from tests import support
from tests.service.test_search import LINEAR_SEARCH, run_frame, submit_frame

LINEAR = {"family": "linear"}
EXPLAIN_LINEAR = {"kind": "explain", "model": LINEAR}
TRAIN_AND_EXPLAIN = [{"kind": "train", "model": LINEAR}, {"kind": "explain"}]


def make_linear_frame(row_count=1000, column_count=4):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(row_count, column_count))).add_prefix("x")
    return frame.assign(label=3 * frame.x0 + frame.x1 + generator.normal(size=row_count))


def get_importances(result):
    return {row["column"]: row for row in result["summary"]["feature_importances"]}


def get_section(backend, run_id):
    with backend.database.begin_read_session() as session:
        digest = load_digest(session, backend.files, session.get_one(RunRecord, run_id))
    return digest.studies[-1]


def test_importance_and_dependence_match_the_closed_form(backend):
    frame = make_linear_frame().assign(copy=lambda frame: 2 * frame.x1)
    display_names = {"columns": {"x0": "Dose"}}
    run_id, results = run_frame(
        backend, frame, studies=[EXPLAIN_LINEAR], display_names=display_names
    )
    importances = get_importances(results["explain"])
    assert next(iter(importances)) == "x0"
    # Permuting a standard normal column with coefficient b adds 2 b² to the squared error of 1.
    for name, coefficient in ("x0", 3), ("x1", 1), ("copy", 1), ("x2", 0):
        row, expected = importances[name], np.sqrt(1 + 2 * coefficient**2) - 1
        assert row["importance"] == pytest.approx(expected, rel=0.1, abs=0.02)
        assert row["importance_low"] <= row["importance"] <= row["importance_high"]
    assert importances["x1"]["permuted_with"] == ["copy"]
    assert results["explain"]["summary"]["segments"] == []
    assert results["explain"]["summary"]["label_issues"] == []

    panel = backend.files.load_plot(run_id, "explain.partial_dependence").panels[0]
    assert panel.x_label == "Dose"
    assert np.polyfit(panel.lines[0].x, panel.lines[0].y, 1)[0] == pytest.approx(3, rel=0.1)
    section = get_section(backend, run_id)
    assert section.texts[0].startswith("The model relies most on: Dose; ")
    assert section.tables[0].headers == ["column", "rise in RMSE"]
    assert len(section.tables[0].rows) == 4


def test_search_winner_is_explained_without_further_fits(backend):
    frame = make_linear_frame(600)
    frame["label"] = np.where(frame.x0 > 0, "yes", "no")
    planted = frame.x0.abs().sort_values().index[-200::8]
    frame.loc[planted, "label"] = np.where(frame.x0[planted] > 0, "no", "yes")
    frame["part"] = np.where(frame.index % 5, "train", "test")
    frame.loc[1, "label"] = None
    studies = [LINEAR_SEARCH, {"kind": "explain"}]
    run_id, results = run_frame(backend, frame, studies=studies, split={"column": "part"})
    summary = results["explain"]["summary"]
    assert summary["model_id"] == results["search"]["summary"]["best"]["model_id"]
    assert (summary["checked_rows"], summary["notes"]) == (479, [])
    [record] = support.read_records(backend, StudyRecord, run_id=run_id, name="explain")
    assert record.required_fit_keys == []

    issues = pd.DataFrame(summary["label_issues"])
    flagged = frame.loc[issues.row - 1]
    assert issues.given_label.tolist() == flagged.label.tolist()
    assert (issues.predicted_label != issues.given_label).all()
    assert issues.given_probability.is_monotonic_increasing
    assert set(flagged.part) == {"train"}
    expected = {index for index in planted if index % 5}
    assert len(expected ^ set(flagged.index)) <= 2


def test_group_by_scores_columns_that_are_not_features(backend):
    frame = make_linear_frame(600).assign(site=["north", "south", None] * 200)
    frame["label"] += np.where(frame.site == "north", 5, 0)
    frame["weight"] = 1.0 + frame.index % 7
    studies = [EXPLAIN_LINEAR | {"group_by": ["Site", "x0"]}]
    run_id, results = run_frame(backend, frame, studies=studies, exclude=["site"], weight="weight")
    scores = pd.DataFrame(results["explain"]["summary"]["group_scores"])
    fit, store = open_model(backend, results["explain"]["rows"][0]["model_id"])
    predictions = store.load_predictions(fit)
    checked = frame.loc[store.load_row_numbers() - 1].assign(output=predictions.outputs)
    by_site = scores[scores.column == "Site"].set_index("value")
    assert by_site.index.tolist() == ["north", "south", "(missing)"]
    for site, rows in checked.fillna("(missing)").groupby("site"):
        expected = root_mean_squared_error(rows.label, rows.output, sample_weight=rows.weight)
        row = by_site.loc[site]
        assert (row.row_count, row.score) == (len(rows), pytest.approx(expected))
        assert row.score_low < row.score < row.score_high
    assert scores[scores.column == "x0"].row_count.tolist() == [len(checked) // 10] * 10
    assert "Scores by group" in [table.title for table in get_section(backend, run_id).tables]


def test_noise_gives_no_findings(backend):
    frame = make_linear_frame(600).assign(label=["no", "no", "no", "yes"] * 150)
    run_id, _ = run_frame(backend, frame, studies=[EXPLAIN_LINEAR])
    assert get_section(backend, run_id).texts == [
        "The model is not clearly better than a constant, so importances may be chance.",
        "No segment of the rows has a confirmed higher error.",
        "The model is too weak to tell whether any label is wrong.",
    ]


def test_unknown_group_by_column_is_refused_at_submission(backend):
    with pytest.raises(InvalidInput, match=r"no column 'x00'\. Did you mean 'x0'") as error:
        submit_frame(backend, make_linear_frame(), studies=[EXPLAIN_LINEAR | {"group_by": ["x00"]}])
    assert error.value.field == "studies[0].group_by"


def test_results_do_not_depend_on_test_rows(backend):
    frame = make_linear_frame(400).assign(
        site=["a", "b"] * 200, part=["train"] * 300 + ["test"] * 100
    )
    edited = frame.copy()
    edited.loc[300:, ["site", "x0"]] = "hidden", 1e6
    edited.loc[300:, "label"] = np.arange(100.0)
    spec = {"studies": [EXPLAIN_LINEAR | {"group_by": ["site", "x0"]}], "split": {"column": "part"}}
    first, second = (run_frame(backend, table, **spec)[1] for table in (frame, edited))
    assert support.drop_keys(first) == support.drop_keys(second)


def test_single_champion_gets_folds_that_are_no_finalists(backend):
    run_id, results = run_frame(backend, make_linear_frame(300), studies=TRAIN_AND_EXPLAIN)
    summary = results["explain"]["summary"]
    assert summary["model_id"] == results["train"]["rows"][0]["model_id"]
    assert summary["checked_rows"] == len(backend.files.load_identities(run_id))
    fits = support.read_records(backend, FitRecord, run_id=run_id)
    assert sum(fit.is_candidate for fit in fits) == 1


def test_slow_champion_is_explained_on_the_validation_rows(backend, monkeypatch):
    monkeypatch.setattr(explain_study, "BUDGET_SECONDS", {"fast": 0})
    run_id, results = run_frame(backend, make_linear_frame(400), studies=TRAIN_AND_EXPLAIN)
    assert len(support.read_records(backend, FitRecord, run_id=run_id)) == 1
    assert next(iter(get_importances(results["explain"]))) == "x0"
    [note] = results["explain"]["summary"]["notes"]
    assert note.startswith("Checked 60 of 340 training and validation rows: the validation rows")


def test_time_split_checks_only_the_latest_rows(backend):
    frame = make_linear_frame(500).assign(day=pd.date_range("2020-01-01", periods=500))
    frame.loc[[10, 400], "label"] = 60
    _, results = run_frame(backend, frame, studies=[EXPLAIN_LINEAR], split={"time": "day"})
    summary = results["explain"]["summary"]
    assert [issue["row"] for issue in summary["label_issues"]] == [401]
    assert "the latest" in summary["notes"][0]


def test_wide_table_is_screened(backend):
    frame = make_linear_frame(500, 150).iloc[:, ::-1]
    _, results = run_frame(backend, frame, studies=[EXPLAIN_LINEAR])
    assert [*get_importances(results["explain"])][:2] == ["x0", "x1"]
    assert results["explain"]["summary"]["notes"][0].startswith("Of 150 columns, only the 100 ")


def test_text_and_date_columns_have_one_importance_each(backend):
    generator = np.random.default_rng(0)
    words = generator.choice([f"word{index}" for index in range(40)], (400, 8))
    frame = pd.DataFrame(
        {
            "review": [" ".join(row) for row in words],
            "sent": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(generator.integers(0, 9000, 400), "h"),
            "label": generator.choice(["bad", "good"], 400),
        }
    )
    frame["review"] += " it was " + frame.label
    _, results = run_frame(backend, frame, studies=[EXPLAIN_LINEAR], split={"time": None})
    assert [*get_importances(results["explain"])] == ["review", "sent"]


def test_images_get_label_issues_but_no_importances(backend):
    generator, labels, file = np.random.default_rng(0), np.arange(300) % 2, io.BytesIO()
    pixels = generator.integers(0, 100, (300, 4, 4)) + 150 * labels[:, None, None]
    labels[:8] = 1 - labels[:8]
    np.savez(file, x=pixels, y=labels)
    dataset = datasets.upload_dataset(backend, "t.npz", file.getvalue(), ReadOptions())
    run_id = submit_run(backend, RunSpec(dataset=dataset.id, studies=[EXPLAIN_LINEAR]))
    support.drain_queue(backend)
    [record] = support.read_records(backend, StudyRecord, run_id=run_id)
    summary = record.result["summary"]
    expected = {row for row in backend.files.load_identities(run_id).index if row <= 8}
    assert {issue["row"] for issue in summary["label_issues"]} == expected
    assert summary["feature_importances"] == []
    assert "explain.label_issues.svg" in get_section(backend, run_id).artifacts
    studies = [EXPLAIN_LINEAR | {"group_by": ["label"]}]
    with pytest.raises(InvalidInput, match="requires a table"):
        submit_run(backend, RunSpec(dataset=dataset.id, studies=studies))
