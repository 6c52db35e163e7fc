"""Every code block of the documents runs here, unless it is output, data or in `exemptions.py`.

A document's shell blocks are one script. Its Python blocks follow, in one namespace.
"""

import json
import os
import re
import zlib

import pytest
import yaml

from heldout import Client
from heldout_core.data.catalog import CATALOG
from heldout_core.studies.run_spec import RunSpec
from tests import support
from tests.access.multi_user_service import MultiUserService
from tests.docs.example_files import write_example_files
from tests.docs.exemptions import EXEMPT_BLOCKS, EXEMPT_COMMANDS, is_exempt
from tests.docs.markdown import DOCUMENTS, extract_code_blocks, list_code_blocks, read_document
from tests.docs.scripts import redirect_to_service, run_script
from tests.support import DOWNLOADED_DATASETS, ROOT

ALL_BLOCKS = [block for document in DOCUMENTS for block in list_code_blocks(document)]
BLOCKS = [block for block in ALL_BLOCKS if not is_exempt(block)]
SCRIPT_BLOCKS = [block for block in BLOCKS if block.language in ("sh", "console", "python")]
SPEC_BLOCKS = [block for block in BLOCKS if block.language in ("json", "yaml")]
TUTORIAL = "docs/tutorial.md"
EXPECTED_OUTPUTS = {
    "README.md": ["The best model is", "RandomForestClassifier"],
    "docs/predictions-from-any-language.md": ['"made_outside": true', "made outside Heldout"],
}
# Outside the tutorial, these replace the standard set, which takes many times as long.
QUICK_STUDIES = [
    {"kind": "baselines"},
    {"kind": "train", "model": {"family": "boosted_trees", "rounds": 5}},
]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Not the `api` of other tests, since the examples create tokens and back up the home."""
    home = tmp_path_factory.mktemp("home")
    with support.start_service(home, workers=2) as api, MultiUserService(home, api) as service:
        service.admin = service.create_user("admin", admin=True)
        yield service


@pytest.fixture
def run_examples(service, tmp_path, monkeypatch, capsys, request):
    """A function that runs a document's examples in `tmp_path`, and returns their output."""
    environment = support.build_environment(
        service.home, url=service.url, token=service.admin.token
    )
    for name in os.environ.keys() - environment.keys():
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)

    # The examples leave their clients open, as scripts do.
    initialize_client = Client.__init__

    def initialize_and_register(client, *arguments, **options):
        initialize_client(client, *arguments, **options)
        request.addfinalizer(client.close)

    monkeypatch.setattr(Client, "__init__", initialize_and_register)

    def run_document(document, default_studies=None):
        blocks = [block for block in SCRIPT_BLOCKS if block.document == document]
        write_example_files(tmp_path, seed=zlib.crc32(document.encode()) // 2)
        if re.search("(RUN|DATASET|MODEL)_ID", "".join(block.source for block in blocks)):
            Client().run("data.csv", "y", studies=QUICK_STUDIES, progress=False)
        output = run_script(
            service.admin,
            tmp_path,
            "".join(map(extract_commands, blocks)),
            home=service.home,
            token=service.admin.token,
            default_studies=default_studies,
        )
        namespace = {"__name__": "__main__"}
        for block in blocks:
            if block.language == "python":
                run_python_block(block, service, namespace)
        return output + capsys.readouterr().out

    return run_document


def extract_commands(block):
    if block.language == "console":
        return "".join(re.findall(r"^\$ (.*\n)", block.source, re.M))
    return block.source if block.language == "sh" else ""


def run_python_block(block, service, namespace):
    source = redirect_to_service(block.source, service.admin)
    if "RUN_ID" in source:
        source = source.replace("RUN_ID", service.admin.get_json("/v1/runs")["items"][0]["id"])
    # The blank lines give a traceback the document's line numbers.
    exec(compile("\n" * block.line_number + source, ROOT / block.document, "exec"), namespace)


@pytest.mark.parametrize(
    "document", sorted({block.document for block in SCRIPT_BLOCKS} - {TUTORIAL})
)
def test_examples_run(run_examples, document, monkeypatch):
    submit = Client.submit
    monkeypatch.setattr(
        Client, "submit", lambda client, spec: submit(client, {"studies": QUICK_STUDIES} | spec)
    )
    monkeypatch.setattr(Client, "local", Client)
    output = run_examples(document, QUICK_STUDIES)
    for expected_output in EXPECTED_OUTPUTS.get(document, ()):
        assert expected_output in output


def test_tutorial_produces_predictions_and_reports(run_examples, tmp_path):
    output = run_examples(TUTORIAL)
    assert output.count("The best model is") == 4
    assert "'malignant' 'malignant'" in output
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 570
    for report in "report.html", "tumour-report/report.html":
        assert "Verdict" in (tmp_path / report).read_text()


@pytest.mark.parametrize("block", SPEC_BLOCKS, ids=str)
def test_spec_is_accepted(service, block):
    """A block is a model, a study or the fields of a run. One on packaged data is submitted."""
    spec = json.loads(block.source) if block.language == "json" else yaml.safe_load(block.source)
    if "family" in spec:
        spec = {"kind": "train", "model": spec}
    if "kind" in spec:
        spec = {"studies": [spec]}
    dataset = RunSpec.model_validate({"dataset": "any"} | spec).dataset
    if dataset in CATALOG and dataset not in DOWNLOADED_DATASETS:
        service.admin.post(f"{service.admin.start(spec)}/cancel")


def test_documented_error_is_the_actual_response(service):
    [source] = extract_code_blocks("docs/api.md", "json")
    response = service.admin.post("/v1/runs", json={"dataset": "iris", "sead": 1})
    assert response.json() == json.loads(source)


def test_documented_benchmarks_exist():
    text = "".join(map(read_document, DOCUMENTS))
    names = re.findall(r"python (?:-m benchmarks[. ]|benchmarks/)(\w+)", text)
    names += " ".join(re.findall(r'ONLY="?((?:\w+ ?)+)', text)).split()
    assert names
    assert set(names) <= {path.stem for path in ROOT.glob("benchmarks/*.py")}


def test_every_block_is_run_or_is_output():
    assert [
        str(block)
        for block in BLOCKS
        if block not in SCRIPT_BLOCKS + SPEC_BLOCKS and block.language not in ("text", "csv")
    ] == []


def test_exemptions_match_the_documents_and_name_existing_tests():
    for document, part in EXEMPT_BLOCKS:
        assert sum(part in block.source for block in list_code_blocks(document)) == 1, part
    sources = "".join(block.source for block in SCRIPT_BLOCKS)
    assert [key for key in EXEMPT_COMMANDS if not re.search(f"^{key}", sources, re.M)] == []
    test_sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    test_names = [*EXEMPT_BLOCKS.values(), *(name for name, _ in EXEMPT_COMMANDS.values())]
    assert [name for name in test_names if f"def {name}(" not in test_sources] == []
