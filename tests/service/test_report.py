"""Report content. test_swagger.py tests rendering in a browser."""

import re
from dataclasses import replace

from heldout_core.report.sections import build_digest
from heldout_core.services.reports import load_report_inputs
from heldout_core.services.submission import submit_run
from heldout_core.store.queries import find_run
from heldout_core.studies.diagnosis.schema import Remedy
from heldout_core.studies.results import ResultRow, StudyResult, StudySummary
from heldout_core.studies.run_spec import RunSpec
from tests.support import BASELINES, make_classification_frame, make_regression_frame

TRAIN = {"kind": "train", "model": {"family": "linear"}}


def get_verdict(api, path):
    return {
        statement["topic"]: statement["text"]
        for statement in api.get_json(f"{path}/digest")["verdict"]
    }


def test_verdict_starts_with_leakage_warning_and_includes_implicit_baseline(api):
    frame = make_regression_frame(seed=75).assign(cents=lambda rows: 100 * rows.label + rows.e)
    spec = {"dataset": api.upload(frame), "target": "label"}
    path, results = api.run(spec | {"studies": [TRAIN]})
    statements = get_verdict(api, path)
    assert list(statements) == ["warning", "best", "test"]
    assert "cents" in statements["warning"]
    mean = api.run(spec | {"studies": BASELINES})[1]["studies"]["baselines"]["rows"][0]
    assert statements["best"].count(f"against RMSE {mean['validation_rmse']:.3f} ") == 1
    assert f"R² {results['studies']['train']['rows'][0]['validation_r2']:.4f}" in statements["best"]
    assert "sealed" in statements["test"]
    assert api.get(f"{path}/test-evaluation").status_code == 404


def test_report_has_ordered_sections_and_lists_prior_looks(api):
    dataset = api.get_json(f"/v1/datasets/{api.upload(make_classification_frame(seed=76))}")
    spec = {"dataset": dataset["id"], "target": "label", "studies": BASELINES}
    first, second = (api.run(spec)[0] for _ in range(2))
    api.evaluate(first)
    api.evaluate(second)
    assert "No earlier run" in api.get(f"{first}/report").text
    report = api.get(f"{second}/report?download=true").text
    section_ids = ["verdict", "data", "ranking", "test", "studies", "record"]
    assert re.findall(r'<section id="(.+?)"', report) == section_ids
    for expected_text in (
        first.split("/")[-1],
        dataset["fingerprint"],
        "1 earlier evaluation",
        "torch 2",
    ):
        assert expected_text in report
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'href="(.*?)"', report))


def test_verdict_reports_when_no_model_beats_baseline_or_models_are_unranked(api):
    noise = make_classification_frame(seed=77).assign(
        label=make_classification_frame(seed=78).label
    )
    spec = {"dataset": api.upload(noise), "target": "label"}
    overfitted = {"kind": "train", "model": {"family": "linear", "degree": 3}}
    assert (
        "no model beats that"
        in get_verdict(api, api.run(spec | {"studies": [overfitted]})[0])["best"]
    )
    spec["split"] = {"validation": 0}
    assert "not ranked" in get_verdict(api, api.run(spec | {"studies": [TRAIN]})[0])["best"]
    folds = [TRAIN | {"folds": 2}]
    assert "on folds" in get_verdict(api, api.run(spec | {"studies": folds})[0])["best"]


def test_digest_includes_custom_study_columns_and_summary(backend):
    spec = RunSpec(dataset="iris", studies=BASELINES)
    with backend.database.begin_read_session() as session:
        report_inputs = load_report_inputs(
            session, backend.files, find_run(session, submit_run(backend, spec))
        )
    remedy = {"remedy": "more_data", "action": "more rows", "treats": "high_variance", "spec": {}}
    remedy |= {"gain": 0.25, "gain_low": 0.1, "gain_high": 0.4}

    class CustomSummary(StudySummary):
        remedies: list[Remedy]

        def list_texts(self):
            return ["Get rows."]

        def get_tables(self):
            return {"remedies": self.remedies}

    row = {"model_id": "m", "family": "linear", "state": "fitted", "error": None, "unknown": None}
    row |= dict.fromkeys(["train_size", "parameters", "train_loss", "validation_loss"])
    rows = [ResultRow(**row, width=width, bias2=0.5) for width in range(50)]
    summary = CustomSummary(best=None, remedies=[remedy])
    result = StudyResult(kind="custom", rows=rows, summary=summary)
    digest = build_digest(replace(report_inputs, studies={"baselines": result}), spec.studies)
    [section] = digest.studies
    main_table, remedies = section.tables
    assert main_table.headers == ["family", "width", "bias²"]
    assert (len(main_table.rows), main_table.rows_left_out) == (40, 10)
    assert remedies.headers == ["remedy", "action", "treats", "gain"]
    assert remedies.rows[0][-1].interval == "0.1000 to 0.4000"
    assert section.texts == ["Get rows."]
