"""The report's structure and content, without a browser."""

import base64
import csv
import io
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from heldout.display import show_run
from heldout_api.pages.figures import load_figures
from heldout_api.routes.pages import get_report
from heldout_core.access.accounts import LOCAL_CALLER
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.layout import Layout
from heldout_core.report.sections import MIXED_FINALISTS_NOTE, build_digest
from heldout_core.studies.learning_curve import FORECAST_LABEL
from heldout_core.studies.prediction_plots import THRESHOLD_LABEL
from tests.in_process import InProcessRun
from tests.support import make_classification_frame, make_regression_frame, open_backend

LINEAR = {"family": "linear"}
TRAIN = {"kind": "train", "model": LINEAR}
TREES = {"family": "boosted_trees", "rounds": 10}
OUTLINE_IDS = ["data", "ranking", "drivers", "failures", "advice", "test"]
RAW_NAMES = {"a": "raw_a", "b": "raw_b", "label": "raw_target", "site": "raw_site"}
DISPLAY_NAMES = {
    "columns": {raw_name: name.title() * 2 for name, raw_name in RAW_NAMES.items()},
    "classes": {"raw_no": "healthy", "raw_yes": "ill"},
}


@pytest.fixture(scope="module")
def evaluated_run(tmp_path_factory):
    """Two classes with rare positives, missing values, wrong labels and display names."""
    frame = make_classification_frame(500).assign(site=["x", "y"] * 250)
    is_positive = frame.a > frame.a.quantile(0.8)
    is_positive.iloc[:8] = ~is_positive.iloc[:8]
    frame["label"] = is_positive.map({False: "raw_no", True: "raw_yes"})
    frame.loc[::20, "b"] = None
    studies = [
        {"kind": "baselines"},
        {"kind": "search", "families": ["linear"]},
        {"kind": "diagnosis", "model": "best"},
        {"kind": "explain", "group_by": ["raw_site"]},
    ]
    with open_backend(tmp_path_factory.mktemp("home")) as backend:
        run = InProcessRun.from_frame(
            backend,
            frame.rename(columns=RAW_NAMES),
            target="raw_target",
            studies=studies,
            display_names=DISPLAY_NAMES,
        )
        run.sealed_digest = run.load_digest()
        run.evaluate(threshold={"recall": 0.7})
        yield run


def load_page(run, download=False):
    return get_report(run.id, run.backend, LOCAL_CALLER, download).body.decode()


def get_section(digest, section_id):
    [section] = [section for section in digest.outline if section.id == section_id]
    return section


def get_column(grid, header):
    return [row[grid.headers.index(header)].text for row in grid.rows]


def load_panels(run, stem):
    return run.backend.files.load_plot(run.id, stem).panels


def load_csv(run, name):
    return list(csv.DictReader(io.StringIO(run.backend.files.load_artifact(run.id, name).decode())))


def test_page_follows_outline_and_shows_each_plot_once(evaluated_run):
    digest, page = evaluated_run.load_digest(), load_page(evaluated_run)
    assert [section.id for section in digest.outline] == OUTLINE_IDS
    expected_ids = ["verdict", *OUTLINE_IDS, "studies", "record"]
    assert re.findall(r'<section id="(.+?)"', page) == expected_ids
    assert all(study.is_detail for study in digest.studies)
    plots = [
        name
        for section in (*digest.outline, *digest.studies)
        for name in (*section.plots, *section.detail_plots)
    ]
    artifacts = evaluated_run.load_inputs().artifacts
    assert sorted(plots) == [name for name in artifacts if name.endswith(".svg")]
    assert page.count("<figure>") == len(plots)


def test_terminal_ends_with_one_screen_in_outline_order(evaluated_run, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    digest = evaluated_run.sealed_digest
    show_run(digest.model_dump(mode="json"))
    screen = capsys.readouterr().out.rpartition(f"\n{digest.title}\n")[2]
    titles = ["Verdict", *(f"{section.title}: " for section in digest.outline)]
    indices = [screen.index(f"\n{title}") for title in titles]
    assert indices == sorted(indices)
    assert sum(len(line) // 101 + 1 for line in screen.splitlines()) <= 36


def test_ranking_of_search_has_each_family_on_the_same_rows(evaluated_run):
    [grid] = get_section(evaluated_run.load_digest(), "ranking").tables
    rows = evaluated_run.load_inputs().studies["search"].rows
    losses = [
        min(row.validation_loss for row in rows if row.family == family)
        for family in ("ensemble", "linear", rows[-1].family)
    ]
    assert get_column(grid, "family") == ["1. ensemble", "2. linear models", "baseline"]
    assert get_column(grid, "loss") == [f"{loss:.4f}" for loss in losses]
    assert (grid.best, grid.best_label) == (0, "best model")


@pytest.mark.parametrize("folds", [None, 2])
def test_ranking_sorts_families_by_their_best_model(backend, folds):
    models = {"trees": TREES, "weak": LINEAR | {"C": 1e-6}, "strong": LINEAR}
    studies = [
        {"kind": "train", "name": name, "model": model, "folds": folds}
        for name, model in models.items()
    ]
    split = {"validation": 0} if folds else {}
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=studies, split=split)
    [grid] = get_section(run.load_digest(), "ranking").tables
    errors = [run.load_summary(name).best.validation_rmse for name in ("strong", "trees")]
    assert errors == sorted(errors)
    assert get_column(grid, "family")[:2] == ["1. linear models", "2. boosted trees"]
    assert get_column(grid, "RMSE")[:2] == [f"{error:.3f}" for error in errors]


def test_display_names_replace_raw_names_outside_specs(evaluated_run):
    digest = evaluated_run.load_digest()
    assert {finding.code for finding in digest.findings} >= {"rare_positives", "missing_values"}
    assert evaluated_run.load_summary("explain").label_issues[0].given_label.startswith("raw_")
    page = re.sub(r"<pre>.*?</pre>", "", load_page(evaluated_run), flags=re.DOTALL)
    assert "Most suspect labels" in page
    plots = [base64.b64decode(text).decode() for text in re.findall(r"base64,([^\"]+)", page)]
    assert re.findall(r".{30}raw_.{30}", " ".join([page, *plots])) == []


def test_classification_verdict_names_target(evaluated_run):
    for digest, topic in (
        (evaluated_run.sealed_digest, "best"),
        (evaluated_run.load_digest(), "test"),
    ):
        texts = {statement.topic: statement.text for statement in digest.verdict}
        assert "'LabelLabel' is 'ill'" in texts[topic]


def test_test_section_marks_threshold_and_shows_goal(evaluated_run):
    champion = evaluated_run.load_inputs().evaluation["rows"][0]
    [grid] = [grid for grid in evaluated_run.load_digest().test.tables if "goal" in grid.headers]
    assert grid.best_label == "chosen"
    assert get_column(grid, "threshold")[grid.best] == f"{champion['threshold']:.4f}"
    assert get_column(grid, "goal")[grid.best] == "recall of at least 70.0%"
    roc, precision_recall, _ = load_panels(evaluated_run, "test.roc")
    point = precision_recall.lines[-1]
    assert roc.lines[-1].label == THRESHOLD_LABEL
    assert point.x + point.y == pytest.approx([champion["test_recall"], champion["test_precision"]])


def test_finalists_table_has_validation_scores_on_the_same_rows(evaluated_run):
    inputs, section = evaluated_run.load_inputs(), evaluated_run.load_digest().test
    ensemble, linear = (inputs.models[key][1] for key in inputs.evaluation["finalists"])
    expected_losses = [
        metrics["validation_loss"]
        for metrics in (ensemble.validation_partition.metrics, linear.metrics, inputs.baseline)
    ]
    assert expected_losses[0] != ensemble.metrics["validation_loss"]
    losses = get_column(section.tables[0], "validation loss")
    assert losses == [f"{loss:.4f}" for loss in expected_losses]
    assert MIXED_FINALISTS_NOTE in section.notes


def test_failures_of_two_classes_state_both_error_rates(evaluated_run):
    decision = evaluated_run.load_summary("diagnosis").decision
    headline = get_section(evaluated_run.sealed_digest, "failures").headline
    assert f"misses {1 - decision.recall:.1%} of the held-out 'ill' rows" in headline
    assert f"wrong {1 - decision.precision:.1%} of the time" in headline


def test_failures_of_several_classes_show_held_out_confusion(backend):
    frame = make_classification_frame(120, classes=3)
    studies = [{"kind": "search", "families": ["linear"]}]
    run = InProcessRun.from_frame(backend, frame, studies=studies)
    assert get_section(run.load_digest(), "failures").plots == ["search.confusion.svg"]
    summary, [panel] = run.load_summary("search"), load_panels(run, "search.confusion")
    assert np.sum(panel.counts) == summary.scored_rows
    accuracy = np.trace(panel.counts) / summary.scored_rows
    assert accuracy == pytest.approx(summary.best.validation_accuracy)


def test_data_headline_has_first_sentence_of_each_finding(backend):
    constants = {f"k{index}": 1 for index in range(12)}
    frame = make_regression_frame().assign(**constants)
    section = InProcessRun.from_frame(backend, frame, studies=[TRAIN]).load_digest().data
    assert "k9, and 2 more. `features`" in section.entries[0].text
    assert "`features`" not in section.headline


def test_each_score_axis_states_its_own_direction(evaluated_run):
    assert "better" not in evaluated_run.load_digest().studies[0].how_to_read
    labels = [panel.x_label for panel in load_panels(evaluated_run, "search.scores")]
    assert labels == ["loss (lower is better)", "average precision (higher is better)"]


def test_csv_files_have_a_label_for_each_model_id(evaluated_run):
    id_count = 0
    for name in evaluated_run.load_inputs().artifacts:
        for row in load_csv(evaluated_run, name) if name.endswith(".csv") else ():
            if "model_id" in row:
                id_count += 1
                assert row["model"], name
    assert id_count > 10
    difference = load_csv(evaluated_run, "test.differences.csv")[-1]
    assert difference["first_model"] == "1. ensemble"
    assert difference["second_model"] == "class frequencies"


def test_leak_warning_shows_its_spec_and_code_is_markup(backend):
    frame = make_regression_frame().assign(cents=lambda rows: 100 * rows.label + rows.e)
    run = InProcessRun.from_frame(backend, frame, studies=[TRAIN], name="`<b>`")
    entry = run.load_digest().data.entries[0]
    assert entry.is_warning
    assert "cents" in entry.spec["exclude"]
    page = load_page(run, download=True)
    assert re.search(r"suggested spec</summary><pre>[^<]*exclude[^<]*cents", page)
    assert "<code>exclude</code>" in page
    assert "&lt;code" not in page


def test_regression_plots_are_in_target_units(backend):
    frame = make_regression_frame().assign(label=lambda rows: 1000 * rows.label)
    studies = [
        {"kind": "baselines"},
        {"kind": "learning_curve", "model": LINEAR},
        {"kind": "train", "model": TREES},
    ]
    run = InProcessRun.from_frame(backend, frame, studies=studies)
    bars, _ = load_panels(run, "baselines.scores")
    curve, _ = load_panels(run, "learning_curve.curve")
    [rounds] = load_panels(run, "train.epochs")
    assert bars.x_label == curve.y_label == rounds.y_label
    assert bars.x_label.startswith("RMSE in target units")
    linear_loss = run.load_summary("baselines").best.validation_loss
    assert bars.series["validation"][-1] == pytest.approx(linear_loss**0.5)
    tree_error = run.load_summary("train").best.validation_rmse
    assert min(rounds.lines[1].y) == pytest.approx(tree_error, rel=1e-3)
    forecast = run.load_summary("learning_curve").forecast
    assert curve.lines[0].label == FORECAST_LABEL
    assert curve.lines[0].y[-1] == pytest.approx(forecast.points[-1].validation_loss ** 0.5)


def test_study_named_data_keeps_only_its_own_artifacts(backend):
    studies = [TRAIN | {"name": "data"}]
    digest = InProcessRun.from_frame(
        backend, make_regression_frame(), studies=studies
    ).load_digest()
    assert {name.split(".")[1] for name in digest.data.artifacts} == {
        "classes",
        "correlations",
        "sample",
    }
    assert {"data.csv", "data.scores.svg"} <= set(digest.studies[0].artifacts)
    assert set(digest.data.artifacts).isdisjoint(digest.studies[0].artifacts)


def test_shortened_table_names_its_file(backend):
    studies = [
        {"kind": "sweep", "name": "my grid", "model": LINEAR, "grid": {"C": [*range(1, 47)]}}
    ]
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=studies)
    [grid] = run.load_digest().studies[0].tables
    assert len(grid.rows) + grid.rows_left_out == len(load_csv(run, grid.file)) == 46
    assert "<code>my-grid.csv</code>" in load_page(run, download=True)


def test_table_without_file_keeps_all_rows(evaluated_run):
    looks = [{"run_id": str(index), "created_at": 0} for index in range(50)]
    digest = build_digest(replace(evaluated_run.load_inputs(), earlier_looks=looks), [])
    assert len(digest.earlier_looks.rows) == 50


def test_plot_stored_with_another_layout_is_rendered_again(backend, monkeypatch):
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=[TRAIN])
    plot = backend.files.load_plot(run.id, "data.classes").model_copy(update={"layout_version": 1})
    files = {
        "data.classes.svg": b"<svg/>",
        "data.classes.png.json": plot.model_dump_json().encode(),
    }
    monkeypatch.setattr(Artifacts, "render_files", lambda _: files)
    backend.files.save_artifacts(run.id, Artifacts())
    figure = load_figures(backend.files, run.id, run.load_digest().data)[0]
    svg = ElementTree.fromstring(base64.b64decode(figure.source.partition(",")[2]))
    width = float(svg.get("width").removesuffix("pt"))
    assert width == pytest.approx(72 * Layout.from_plot(plot).width)
