"""The OpenAPI document: complete, accurate, and sufficient for client generation."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from heldout_core.studies.kinds import Study
from tests import support
from tests.support import BASELINES

GUIDES = {kind.model_fields["kind"].default: kind.guide for kind in get_args(get_args(Study)[0])}
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
GENERATED_CLIENT_SCRIPT = """
import sys, time
from generated import Client
from generated.api.data_sets import upload_dataset
from generated.api.results import get_results
from generated.api.runs import create_run, get_run
from generated.api.test_evaluation import create_test_evaluation, get_test_evaluation
from generated.models import Baselines, EvaluationRequest, LinearSpec, RunSpec, Train, UploadForm
from generated.types import File

def wait_for_completion(endpoint):
    while (response := endpoint.sync(run.id, client=client)).state in ("queued", "running"):
        time.sleep(0.05)
    return response

client = Client(sys.argv[1], raise_on_unexpected_status=True, httpx_args={"trust_env": False})
form = UploadForm(file=File(open("table.csv", "rb"), "table.csv"))
dataset = upload_dataset.sync(client=client, body=form)
studies = [Baselines(), Train(model=LinearSpec(degree=2))]
run = create_run.sync(client=client, body=RunSpec(dataset.id, target="label", studies=studies))
print(wait_for_completion(get_run).state)
print(*get_results.sync(run.id, client=client).studies.additional_keys)
create_test_evaluation.sync(run.id, client=client, body=EvaluationRequest())
print(wait_for_completion(get_test_evaluation).state)
print(create_test_evaluation.sync(run.id, client=client, body=EvaluationRequest()).type_)
"""


@pytest.fixture(scope="module")
def document(api):
    return api.get_json("/openapi.json")


def list_operations(document):
    return [operation for path in document["paths"].values() for operation in path.values()]


def test_every_operation_parameter_and_field_has_a_description(document):
    for operation in list_operations(document):
        assert operation["description"]
        assert all(parameter["description"] for parameter in operation.get("parameters", ()))
    schemas = document["components"]["schemas"]
    undescribed = [
        f"{name}.{field_name}"
        for name, schema in schemas.items()
        for field_name, field in schema.get("properties", {}).items()
        if "description" not in field | schemas.get(field.get("$ref", "").split("/")[-1], {})
    ]
    assert undescribed == []


def test_operation_ids_are_short_and_stable(document):
    assert sorted(operation["operationId"] for operation in list_operations(document)) == sorted(
        """list_workers get_metrics
        get_preview reread_dataset
        get_training_rows get_unlabelled_rows upload_predictions explain_model compare_models
        get_feature_table claim_jobs renew_leases release_leases complete_job fail_job
        list_refit_jobs complete_refit get_leaderboard release_test_scores download_reports
        health upload_dataset list_datasets list_built_in_datasets get_dataset delete_dataset
        get_ledger set_cap_on_looks create_run list_runs get_run rename_run cancel_run resume_run
        delete_run follow_run get_report get_results get_digest compare_runs list_artifacts
        get_artifact create_test_evaluation get_test_evaluation list_models get_model delete_model
        get_validation_predictions get_validation_plot get_coefficients create_predictions
        get_model_card export_model share_dataset unshare_dataset get_caller
        get_roster score_model""".split()  # noqa: SIM905
    )


def test_each_study_kind_has_a_guide_and_a_runnable_example(api, document):
    body = document["paths"]["/v1/runs"]["post"]["requestBody"]["content"]["application/json"]
    studies = document["components"]["schemas"]["RunSpec"]["properties"]["studies"]["anyOf"][0]
    kinds = studies["items"]["discriminator"]["mapping"]
    paths = {kind: api.start(body["examples"][kind]["value"]) for kind in kinds}
    for kind, path in paths.items():
        api.wait_for_success(path)
        section, *_ = api.get_json(f"{path}/digest")["studies"]
        assert (section["kind"], section["how_to_read"]) == (kind, GUIDES[kind])
        assert len(GUIDES[kind]) > 40
        assert section["tables"][0]["rows"]
        assert GUIDES[kind][:20] in api.get(f"{path}/report").text


def test_generated_client_completes_a_run(api, tmp_path):
    (tmp_path / "openapi.json").write_bytes(api.get("/openapi.json").content)
    binary_types = "image/svg+xml", "application/zip", "application/vnd.apache.arrow.stream"
    overrides = ", ".join(f"{name}: application/octet-stream" for name in binary_types)
    (tmp_path / "config.yaml").write_text(
        f"{{post_hooks: [], content_type_overrides: {{{overrides}}}}}"
    )
    support.make_classification_frame(seed=72).to_csv(tmp_path / "table.csv", index=False)
    generator = Path(sys.executable).with_name("openapi-python-client")
    options = "--path openapi.json --config config.yaml --meta none --output-path generated"
    subprocess.run(
        [generator, "generate", *options.split(), "--fail-on-warning"], cwd=tmp_path, check=True
    )
    output = subprocess.check_output(
        [sys.executable, "-c", GENERATED_CLIENT_SCRIPT, str(api.base_url)], cwd=tmp_path, text=True
    )
    assert output.split() == [
        *("succeeded", "baselines", "train", "succeeded"),
        "urn:heldout:already-evaluated",
    ]


def replace_downloadable_datasets(value):
    """Hypothesis samples strings from the source code, including downloadable dataset names."""
    if isinstance(value, dict):
        return {name: replace_downloadable_datasets(item) for name, item in value.items()}
    if isinstance(value, list):
        return [replace_downloadable_datasets(item) for item in value]
    return re.sub(r".*(mnist|bean).*", "iris", value) if isinstance(value, str) else value


def fuzz_operation(api, operation, existing_ids):
    modes = (operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

    @settings(
        max_examples=int(os.environ.get("HELDOUT_FUZZ_EXAMPLES", 12)),
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(*modes), st.booleans())
    def check_response(case, uses_generated_ids):
        case.path_parameters, case.body = (
            replace_downloadable_datasets(case.path_parameters),
            replace_downloadable_datasets(case.body),
        )
        if not uses_generated_ids:
            case.path_parameters = {name: existing_ids[name] for name in case.path_parameters or ()}
            if isinstance(case.body, dict) and "dataset" in case.body:
                case.body["dataset"] = "iris"
        response = case.call(base_url=str(api.base_url), proxies={"http": "", "all": ""})
        case.validate_response(response, checks=CHECKS)
        if operation.label == "POST /v1/runs" and response.status_code == 202:
            api.delete(f"/v1/runs/{response.json()['id']}")

    check_response()


def test_responses_conform_to_schema_under_schemathesis(tmp_path):
    """Uses a separate service, because requests delete resources and set `max_looks`."""
    with support.start_service(tmp_path) as api:
        dataset = api.upload(support.make_classification_frame(classes=2))
        path, _ = api.run({"dataset": dataset, "target": "label", "studies": BASELINES})
        existing_ids = {
            "dataset_id": dataset,
            "run_id": path.split("/")[-1],
            "name": "baselines.csv",
        }
        existing_ids["model_id"] = api.evaluate(path)["champion"]
        schema = schemathesis.openapi.from_dict(api.get_json("/openapi.json"))
        operations = [result.ok() for result in schema.get_all_operations()]
        for operation in sorted(
            operations, key=lambda operation: operation.method.lower() == "delete"
        ):
            fuzz_operation(api, operation, existing_ids)
        assert api.get(path).status_code == 404
