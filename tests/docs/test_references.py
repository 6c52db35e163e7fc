"""The links of the documents, and the public names that they must mention."""

import re

import pytest
import typer

from heldout.cli import app
from heldout_core.data.spec import SplitSpec
from heldout_core.models.families import FAMILIES
from heldout_core.settings import Settings
from heldout_core.studies.kinds import STUDY_TYPES
from heldout_core.studies.run_spec import RunSpec
from tests.docs.markdown import DOCUMENTS, FENCE, read_document
from tests.support import ROOT


def list_anchors(path):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("document", [*DOCUMENTS, "CHANGELOG.md"])
def test_links_lead_to_existing_files_and_headings(document):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", read_document(document))):
        file_name, _, anchor = link.partition("#")
        path = (ROOT / document).parent / file_name if file_name else ROOT / document
        if not path.is_file() or (anchor and anchor not in list_anchors(path)):
            broken_links.append(link)
    assert broken_links == []


def test_readme_links_to_every_page():
    assert [page for page in DOCUMENTS[1:] if f"]({page})" not in read_document("README.md")] == []


def test_every_field_setting_and_command_is_documented():
    spec_types = [RunSpec, SplitSpec, *STUDY_TYPES]
    spec_types += [
        family.spec_type
        for family in FAMILIES
        if family.is_learner and not family.spec_type.is_external
    ]
    names = {f"`{name}`" for spec_type in spec_types for name in spec_type.model_fields}
    names |= {f"`{study_type.model_fields['kind'].default}`" for study_type in STUDY_TYPES}
    names |= {f"HELDOUT_{name.upper()}" for name in Settings.model_fields}
    text = "".join(map(read_document, DOCUMENTS))
    assert sorted(name for name in names if name not in text) == []
    group = typer.main.get_command(app)
    commands = [name for name, command in group.commands.items() if not command.hidden]
    assert [name for name in commands if f"`{name}" not in read_document("docs/api.md")] == []
