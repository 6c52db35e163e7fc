"""The specs in examples/, and the study kind in docs/architecture.md."""

from types import SimpleNamespace

import pytest

from heldout import Client
from heldout.sources import SPEC_SUFFIXES, load_spec
from heldout_core.fitting.training import run_fits
from heldout_core.models.base import TrainingContext
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.studies import resampled, train
from heldout_core.studies.context import StudyContext
from heldout_core.studies.run_spec import RunSpec
from heldout_core.studies.study import StudyInputs
from tests import support
from tests.docs.markdown import extract_code_blocks
from tests.support import DOWNLOADED_DATASETS, ROOT

EXAMPLES = sorted(path for path in (ROOT / "examples").rglob("*") if path.suffix in SPEC_SUFFIXES)
FIELD_LIMITS = {"repeats": 2, "seeds": 2, "folds": 2, "epochs": 2, "updates": 20, "rounds": 10}
MAX_ROWS, MAX_GRID_VALUES = 400, 2


def scale_down_spec(value, name=None):
    if name == "grid":
        return {field: values[:MAX_GRID_VALUES] for field, values in value.items()}
    if name == "sizes" and value:
        return [size for size in value if size != "all" and size < MAX_ROWS] + ["all"]
    if isinstance(value, dict):
        return {field: scale_down_spec(item, field) for field, item in value.items()}
    if isinstance(value, list):
        return [scale_down_spec(item) for item in value]
    return (
        min(value, FIELD_LIMITS[name]) if name in FIELD_LIMITS and isinstance(value, int) else value
    )


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_spec_runs_and_produces_a_report(api, path):
    original_spec = load_spec(path)
    studies = RunSpec.model_validate(original_spec | {"dataset": "any"}).studies or []
    spec = scale_down_spec(original_spec)
    if original_spec["dataset"] in DOWNLOADED_DATASETS:
        support.require_dataset(original_spec["dataset"])
        for study, study_fields in zip(studies, spec.get("studies", ()), strict=True):
            if "train_size" in type(study).model_fields:
                study_fields["train_size"] = min(study.train_size or MAX_ROWS, MAX_ROWS)
    with Client(str(api.base_url)) as client:
        run = client.run(spec)
        sections, report = run.digest()["studies"], run.report()
        assert not [
            row
            for result in run.results()["studies"].values()
            for row in result["rows"]
            if row.get("error")
        ]
    assert all(section["how_to_read"] and section["tables"] for section in sections)
    assert report.count("<figure>") > len(sections)


def test_study_kind_in_architecture_document_runs():
    source = extract_code_blocks("docs/architecture.md", "python")[0]
    namespace = vars(resampled) | vars(train) | {"MlpSpec": MlpSpec, "__name__": __name__}
    exec(source, namespace)
    partitions = support.prepare_frame(support.make_classification_frame()).unsealed
    context = StudyContext(
        **{"run_id": "r", "seed": 0, "mode": "fast", "metric": "loss", "column_count": 5},
        **{"train_row_count": 210, "max_fold_count": 210, "validation_row_count": 45},
        classes=partitions.feature_schema.classes,
    )
    study, fit_results = namespace["Depths"](folds=2).resolve_defaults(context), {}
    while fits := study.plan(context, fit_results):
        fit_results |= {
            fit.key: fit_result
            for fit, fit_result, _ in run_fits(fits, partitions, TrainingContext(3))
        }
    study_output = study.summarize(
        context, StudyInputs(fit_results, SimpleNamespace(rows=partitions), {})
    )
    assert [row.hidden for row in study_output.result.rows] == ["64", "64-64", "64-64-64"]
    assert study_output.result.summary.refit.validation_accuracy > 0.5
    assert b"<svg" in study_output.artifacts.render_files()["depths.scores.svg"]
