"""Preparation of a run's unsealed and sealed rows from stored datasets."""

from heldout_core import parallel
from heldout_core.data.catalog import CATALOG
from heldout_core.data.image_preparation import append_test_images, prepare_images
from heldout_core.data.image_table_preparation import prepare_image_table
from heldout_core.data.preparation import PreparedData, prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.data.split import PreviousSplitLoader
from heldout_core.data.split_selection import CheckHistoryLoader
from heldout_core.errors import InvalidInput
from heldout_core.readers.images import Images
from heldout_core.readers.table import Table


@parallel.set_thread_count(parallel.MAX_THREADS)
def prepare_rows(
    spec: DataSpec,
    data: Table | Images,
    test_data: Table | Images | None,
    load_previous_split: PreviousSplitLoader,
    load_check_history: CheckHistoryLoader | None = None,
) -> PreparedData:
    if spec.target is None and spec.dataset in CATALOG:
        spec = spec.model_copy(update={"target": CATALOG[spec.dataset].target})
    if isinstance(data, Table) and not isinstance(test_data, Images):
        if data.image_column:
            return prepare_image_table(data, spec, test_data, load_previous_split)
        return prepare_table(data, spec, test_data, load_previous_split, load_check_history)
    if isinstance(data, Table) or isinstance(test_data, Table):
        raise InvalidInput(
            "`dataset` and `split.test_dataset` must both be tables or both be images, got one "
            "of each.",
            "split.test_dataset",
        )
    prepared = prepare_images(
        append_test_images(data, test_data) if test_data else data, spec, load_previous_split
    )
    prepared.parts[2] -= len(data.labels) if test_data else 0
    return prepared
