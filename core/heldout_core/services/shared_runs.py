"""Preparing a user's run on a shared dataset, under its fixed target and split."""

from dataclasses import replace

import pandas as pd

from heldout_core.access.accounts import LOCAL_CALLER
from heldout_core.arrays import count_effective_rows, normalize_weights
from heldout_core.data.feature_columns import EXCLUSION_REASONS
from heldout_core.data.preparation import PreparedData
from heldout_core.data.spec import AUTO, DataSpec, SplitSpec
from heldout_core.data.split import Parts
from heldout_core.errors import Conflict, Forbidden, InvalidInput
from heldout_core.formatting import format_list
from heldout_core.readers.images import Images
from heldout_core.readers.table import Table
from heldout_core.readers.type_inference import match_names
from heldout_core.report.trust import list_leaking_columns
from heldout_core.schema import Finding
from heldout_core.seal import ledger
from heldout_core.services import datasets
from heldout_core.services.preparation import prepare_rows
from heldout_core.store.backend import Backend
from heldout_core.store.records import ShareRecord

MIN_EFFECTIVE_TEST_ROWS = 30
SHARED_SPLIT = Finding(
    code="shared_split",
    message="An administrator has fixed the target and the split. Checks that count the test rows "
    "too are left out, and so are plots of single test rows.",
)


def prepare_shared_rows(backend: Backend, spec: DataSpec, lineage: ledger.Lineage) -> PreparedData:
    """Prepare a run with only the columns that its share releases.

    Otherwise the service's models could use a copy of the target that other models do not get.
    """
    prepared, share = _apply_shared_split(backend, spec, lineage), lineage.share
    if share is None or share.released_columns is None:
        return prepared
    released_columns = set(share.released_columns)
    columns = prepared.unsealed.feature_schema.columns
    if names := [name for name in columns if name not in released_columns]:
        if spec.features is not None:
            raise Forbidden(
                f"features contains {format_list(names)}, which the share withholds. Choose from "
                f"its released_columns: {format_list(share.released_columns)}.",
                "features",
            )
        spec = spec.model_copy(update={"exclude": [*spec.exclude, *names]})
        prepared = _apply_shared_split(backend, spec, lineage)
    # These findings say that `features` can bring a column back.
    exclusions = [finding for finding in prepared.findings if finding.code in EXCLUSION_REASONS]
    findings = [finding for finding in prepared.findings if finding not in exclusions]
    names += [name for finding in exclusions for name in finding.columns]
    if names:
        message = f"Left out, as the share withholds them: {format_list(names)}."
        findings.append(Finding(code="withheld_columns", columns=names, message=message))
    return replace(prepared, findings=findings)


def _apply_shared_split(backend: Backend, spec: DataSpec, lineage: ledger.Lineage) -> PreparedData:
    """Prepare the rows without the findings and notes that depend on test rows."""
    share, row_index = lineage.share, pd.Index(lineage.row_ids)
    assert share
    spec = spec.model_copy(update=_get_fixed_fields(spec, share))
    part_indices = (
        row_index.get_indexer(pd.Index(part))
        for part in backend.files.load_split(share.split_digest)
    )
    parts: Parts = [part[part >= 0] for part in part_indices]
    data = datasets.load_dataset(backend, lineage.dataset, "dataset")
    test_data = load_test_data(backend, spec)
    try:
        prepared = prepare_rows(spec, data, test_data, lambda _: parts)
    except InvalidInput as error:
        if error.field != "split.test_dataset":
            raise
        # Replace the message, which may quote a test cell.
        message = (
            "A column in `features` is missing from the test rows or has another type there. Use "
            "fewer features."
        )
        raise InvalidInput(message, "features") from None
    if save_shared_split(backend, spec, prepared) != share.split_digest:
        raise Conflict(
            f"The shared split of data set '{spec.dataset}' cannot be reproduced. Ask the "
            "administrator to share it again."
        )
    findings = [*prepared.unsealed_findings, SHARED_SPLIT]
    _check_test_weights(prepared, spec)
    # Tables sum the test weights by class, which in the column's units could reveal a test cell.
    sealed = replace(prepared.sealed, notes=[], weights=normalize_weights(prepared.sealed.weights))
    return replace(prepared, findings=findings, sealed=sealed)


def list_released_columns(
    backend: Backend, lineage: ledger.Lineage, share: ShareRecord, requested_names: list[str] | None
) -> list[str]:
    """List the columns that the share's users get as features.

    They are among the default features, which omit IDs and copies of the target. A column that
    nearly gives the target away is released only if it is requested.
    """
    row_ids = datasets.load_row_ids(backend, share.dataset_id)
    shared_lineage = replace(lineage, row_ids=row_ids, share=share)
    prepared = _apply_shared_split(backend, DataSpec(dataset=share.dataset_id), shared_lineage)
    columns = list(prepared.unsealed.feature_schema.columns)
    if requested_names is not None:
        matches = match_names(requested_names, columns)
        if refused_names := [name for name in requested_names if name not in matches]:
            raise InvalidInput(
                f"released_columns contains {format_list(refused_names)}, but an ID, a copy of the "
                f"target or an unknown column cannot be released. Choose from: "
                f"{format_list(columns)}.",
                "released_columns",
            )
        return list(dict.fromkeys(matches[name] for name in requested_names))
    leaking_columns = set(list_leaking_columns(map(Finding.model_dump, prepared.findings)))
    if leaking_columns.issuperset(columns):
        raise InvalidInput(
            f"Every feature nearly gives away target='{share.target}', so none is released by "
            f"default. Name them in released_columns: {format_list(columns)}.",
            "released_columns",
        )
    return [name for name in columns if name not in leaking_columns]


def _check_test_weights(prepared: PreparedData, spec: DataSpec) -> None:
    """Reject weights that are concentrated on a few test rows, whose labels the scores reveal."""
    sealed = prepared.sealed
    min_count = min(MIN_EFFECTIVE_TEST_ROWS, len(prepared.parts[2]) / 2)
    if count_effective_rows(len(sealed.labels), sealed.weights) < min_count:
        raise Forbidden(
            f"weight={spec.weight!r} is concentrated on so few test rows of the shared data set "
            "that the scores would reveal their labels. Name another column, or remove weight.",
            "weight",
        )


def get_split(share: ShareRecord) -> SplitSpec:
    """Return the share's resolved split. One of format 1 lacks `adjacent_rows`."""
    return SplitSpec(**{"adjacent_rows": "independent"} | share.split)


def load_test_data(backend: Backend, spec: DataSpec) -> Table | Images | None:
    if (test_id := spec.split.test_dataset) is None:
        return None
    field = "split.test_dataset"
    return datasets.load_dataset(
        backend, datasets.find_dataset(backend, test_id, LOCAL_CALLER, field), field
    )


def save_shared_split(backend: Backend, spec: DataSpec, prepared: PreparedData) -> str:
    """Store the split under the owners' row ids. Returns its digest."""
    row_ids, test_row_ids = (
        datasets.load_row_ids(backend, dataset_id, "dataset")
        for dataset_id in (spec.dataset, spec.split.test_dataset or spec.dataset)
    )
    return ledger.save_split(backend.files, row_ids, test_row_ids, prepared.parts)


def _get_fixed_fields(spec: DataSpec, share: ShareRecord) -> dict[str, object]:
    """Return the fields that the share fixes.

    `spec` may repeat them, as a copy of an earlier run's spec does, but a different value raises
    Forbidden.
    """
    split = get_split(share)
    is_conflicting = {
        "target": (spec.target or share.target).strip().casefold() != share.target.casefold(),
        "task": spec.task not in (None, share.task),
    }
    for name in sorted(spec.split.model_fields_set):
        is_conflicting[f"split.{name}"] = getattr(spec.split, name) not in (
            AUTO,
            getattr(split, name),
        )
    if field := next(filter(is_conflicting.get, is_conflicting), None):
        raise Forbidden(
            f"`{field}` is fixed by the share of data set '{spec.dataset}'. Remove it from the "
            "spec.",
            field,
        )
    return {"target": share.target, "task": share.task, "split": split}
