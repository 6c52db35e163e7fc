"""Typed results serialize to exactly the JSON that they were loaded from."""

import json
import tarfile

import pytest
from pydantic import ValidationError

from heldout_core.studies.kinds import STUDY_RESULT_ADAPTER
from tests.support import ROOT


@pytest.fixture(scope="module")
def stored_results():
    with tarfile.open(ROOT / "tests" / "homes" / "format-1.tar.xz") as archive:
        member = next(member for member in archive if member.name.endswith("expected.json"))
        responses_by_user = json.load(archive.extractfile(member))["responses"]
    return [
        result
        for responses in responses_by_user.values()
        for path, response in responses.items()
        if path.endswith("/results")
        for result in response["studies"].values()
    ]


def test_stored_results_keep_their_keys_key_order_and_number_types(stored_results):
    assert len({result["kind"] for result in stored_results}) == 9
    for expected in stored_results:
        actual = STUDY_RESULT_ADAPTER.dump_json(STUDY_RESULT_ADAPTER.validate_python(expected))
        assert json.dumps(json.loads(actual)) == json.dumps(expected)


def test_unknown_summary_key_is_rejected(stored_results):
    result = stored_results[0]
    with pytest.raises(ValidationError, match="misspelled_key"):
        STUDY_RESULT_ADAPTER.validate_python(
            result | {"summary": result["summary"] | {"misspelled_key": 1}}
        )


def test_json_schema_describes_the_summary_of_each_kind():
    schemas = STUDY_RESULT_ADAPTER.json_schema(mode="serialization")["$defs"]
    assert schemas["SweepResult"]["properties"]["summary"]["$ref"] == "#/$defs/SweepSummary"
    assert set(schemas["SweepSummary"]["required"]) == {
        "metric",
        "best",
        "simplest_within_one_se",
        "best_at_edge",
    }
    assert schemas["WeakClass"]["properties"]["class"]["type"] == "string"
