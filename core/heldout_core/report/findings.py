"""The report's section on the data: the findings, with the warnings first."""

import re
import textwrap

from heldout_core.report.inputs import ReportInputs
from heldout_core.report.schema import Entry, Section
from heldout_core.report.trust import DOUBT_BY_CODE, TARGET_LEAKAGE_CODES
from heldout_core.schema import Row

DATA_GUIDE = (
    "These come from the training rows alone. Look for rare classes or a long tail, and for "
    "features that repeat each other."
)
NO_FINDINGS_TEXT = "The checks on the data found nothing to report."
DETAIL_PLOT = "data.correlations.svg"
MAX_HEADLINE_FINDINGS, MAX_SENTENCE_LENGTH = 2, 140
# A sentence can start with a field's name between backticks.
SENTENCE_BOUNDARY = re.compile(r"(?<=\.)\s+(?=[A-Z`])")
# A message has a name between quotes or in a list. Elsewhere, the same letters are a word.
NAME_PATTERN = r"(?:(?<=')|(?<=[:,] )|(?<=Without ))({names})(?=[',;]|\.(?!\S)| \()"


def build_data_section(inputs: ReportInputs, artifacts: list[str]) -> Section:
    entries = [
        Entry(
            text=_apply_display_names(inputs, finding),
            is_warning=finding["code"] in (*TARGET_LEAKAGE_CODES, *DOUBT_BY_CODE),
            spec=finding.get("spec"),
        )
        for finding in inputs.preparation["findings"]
    ]
    entries.sort(key=lambda entry: not entry.is_warning)
    plots = [name for name in artifacts if name.endswith(".svg")]
    return Section(
        id="data",
        title="The data",
        kind="data",
        done=bool(artifacts),
        how_to_read=DATA_GUIDE,
        headline=_write_headline(entries),
        texts=[] if entries else [NO_FINDINGS_TEXT],
        entries=entries,
        plots=[name for name in plots if name != DETAIL_PLOT],
        detail_plots=[name for name in plots if name == DETAIL_PLOT],
        artifacts=artifacts,
    )


def _write_headline(entries: list[Entry]) -> str:
    shown = entries[:MAX_HEADLINE_FINDINGS]
    sentences = [
        textwrap.shorten(
            SENTENCE_BOUNDARY.split(entry.text)[0], MAX_SENTENCE_LENGTH, placeholder=" ..."
        )
        for entry in shown
    ]
    if len(entries) > len(shown):
        sentences.append(f"The report has {len(entries) - len(shown)} more.")
    return " ".join(sentences) or NO_FINDINGS_TEXT


def _apply_display_names(inputs: ReportInputs, finding: Row) -> str:
    """A stored message has the table's own names, which a spec must use."""
    column_names = inputs.spec["display_names"]["columns"]
    display_names = inputs.spec["display_names"]["classes"] | {
        name: column_names[name]
        for name in (*finding.get("columns", ()), inputs.preparation["target"])
        if name in column_names
    }
    if not display_names:
        return str(finding["message"])
    names = "|".join(map(re.escape, sorted(display_names, key=len, reverse=True)))
    pattern = NAME_PATTERN.format(names=names)
    return re.sub(pattern, lambda match: display_names[match[1]], finding["message"])
