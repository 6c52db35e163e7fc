"""Drawing a share's split, so that it seals no row that its users have seen."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from heldout_core.access.accounts import LOCAL_CALLER
from heldout_core.data.catalog import CATALOG
from heldout_core.data.identity import identify_table
from heldout_core.data.preparation import PreparedData
from heldout_core.data.spec import DataSpec
from heldout_core.data.split import PARTS, Parts, PreviousSplitLoader
from heldout_core.data.split_rule import SplitRule
from heldout_core.data.split_selection import CheckHistory, CheckHistoryLoader
from heldout_core.errors import Conflict, InvalidInput
from heldout_core.readers.images import Images
from heldout_core.readers.table import Table
from heldout_core.seal import ledger
from heldout_core.services import datasets, shared_runs
from heldout_core.services.preparation import prepare_rows
from heldout_core.services.share_overlaps import Overlaps, check_test_rows
from heldout_core.store.backend import Backend
from heldout_core.store.records import ShareRecord


def check_test_dataset(backend: Backend, spec: DataSpec) -> None:
    if (test_id := spec.split.test_dataset) is None:
        return
    if test_id in (*CATALOG, spec.dataset):
        message = (
            f"Users can run on data set '{test_id}' and so see its rows. Upload the test rows as a "
            "separate data set."
        )
        raise InvalidInput(message, "split.test_dataset")
    datasets.find_dataset(backend, test_id, LOCAL_CALLER, "split.test_dataset")


def draw_split(
    lineage: ledger.Lineage,
    spec: DataSpec,
    share: ShareRecord,
    overlaps: Overlaps,
    is_split_requested: bool,
) -> None:
    """Split the dataset, and set the columns of `share` that depend on the split.

    If that split is refused, the rows keep the parts in which users have seen them. Raises Conflict
    if the terms do not allow that.
    """
    backend = lineage.backend
    data = datasets.load_dataset(backend, lineage.dataset)
    test_data = shared_runs.load_test_data(backend, spec)

    def try_split(load_split: PreviousSplitLoader, load_history: CheckHistoryLoader) -> None:
        prepared = prepare_rows(spec, data, test_data, load_split, load_history)
        share.split_digest = shared_runs.save_shared_split(backend, spec, prepared)
        share.target = prepared.rule.target
        check_test_rows(backend.files, share, overlaps)
        _describe_split(share, data, prepared)

    def load_seen_split(rule: SplitRule) -> Parts | None:
        return _load_seen_parts(lineage, overlaps, rule if is_split_requested else None)

    try:
        try_split(lineage.load_previous_split, lineage.load_check_history)
    except Conflict:
        if not overlaps.seen_splits:
            raise
        for load_history in lineage.load_check_history, _load_format_1_history:
            with suppress(Conflict, InvalidInput):
                return try_split(load_seen_split, load_history)
        raise


def _load_format_1_history(rule: SplitRule) -> CheckHistory:
    """Keep the rule that the names suggest: format 1 split without the dependence check."""
    return CheckHistory(has_format_1_split=True)


def _load_seen_parts(
    lineage: ledger.Lineage, overlaps: Overlaps, rule: SplitRule | None
) -> Parts | None:
    """Return the row indices of each part of the seen splits, or of those that follow `rule`."""
    backend, aliases = lineage.backend, overlaps.aliases
    row_ids = aliases.canonicalize(datasets.load_row_ids(backend, lineage.dataset.id))
    splits = [
        ledger.load_split(backend.files, seen.digest, aliases)
        for seen in overlaps.seen_splits
        if rule is None or seen.rule == ledger.describe_rule(rule)
    ]
    # The test parts come last, so a row stays a test row only if no split has unsealed it.
    return ledger.merge_parts(
        [
            (index, ledger.find_rows(row_ids, split[index]))
            for index in range(len(PARTS))
            for split in splits
        ]
    )


def _describe_split(share: ShareRecord, data: Table | Images, prepared: PreparedData) -> None:
    unsealed_frame = datasets.to_frame(data).iloc[np.append(*prepared.parts[:2])]
    if isinstance(data, Table):
        data = replace(data, frame=data.frame.loc[unsealed_frame.index])
    share.task = prepared.rule.task
    share.split = prepared.rule.spec.model_dump(mode="json")
    share.sizes = dict(zip(PARTS, map(len, prepared.parts), strict=True))
    share.columns = datasets.describe_columns(data)
    share.fingerprint = datasets.format_fingerprint(identify_table(unsealed_frame, 0).fingerprint)
