"""The report's section on the models whose predictions were uploaded."""

from heldout_core.formatting import format_count, format_list
from heldout_core.models.uploaded import UNCHECKED_NOTE, UploadedSpec
from heldout_core.report.grids import build_grid
from heldout_core.report.inputs import ReportInputs
from heldout_core.report.schema import Section

MAX_NAMED_COUNT = 3
GUIDE = (
    "These models were fitted elsewhere. One is the champion only if a test evaluation names it "
    "first."
)


def build_uploaded_sections(inputs: ReportInputs) -> list[Section]:
    """Return one section, or none if the run has no uploaded model."""
    rows = [
        {"name": fit.model.name, "model_id": model_id} | result.metrics
        for model_id, (fit, result) in inputs.models.items()
        if isinstance(fit.model, UploadedSpec) and not inputs.is_from_other_run(model_id)
    ]
    if not rows:
        return []
    rows.sort(key=lambda row: row["name"])
    names = [f"'{row['name']}'" for row in rows]
    columns = ["name", "model_id", *(f"validation_{metric}" for metric in inputs.metrics)]
    section = Section(
        id="uploaded",
        title="Uploaded predictions",
        kind="uploaded",
        how_to_read=GUIDE,
        headline=f"{format_count(len(rows), 'model')}: {format_list(names, MAX_NAMED_COUNT)}.",
        tables=[build_grid("", rows, columns)],
        notes=[UNCHECKED_NOTE],
    )
    return [section]
