"""The networks that a search trains, sized by the table's shape."""

import math

from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.schema import Row

# The eval set is scored this many times, which is too few to overfit it.
EPOCH_COUNT, PATIENCE = 12, 5
# The update count and the batch size grow as powers of the row count over this one.
REFERENCE_ROW_COUNT = 500
REFERENCE_UPDATE_COUNT, MAX_UPDATE_COUNT = 500, 3000
# Periodic features multiply the first layer's cost, so their total is limited.
MAX_PERIODIC_INPUT_COUNT = 128
# More rows for each number resolve finer detail, so frequencies grow as √(rows / numbers).
FREQUENCY_FACTOR, MIN_FREQUENCY_STD, MAX_FREQUENCY_STD = 0.1, 0.5, 4.0
MAX_CLASSES_FOR_NARROW_LAYERS = 16
# The L1 penalty that selects inputs grows as √(columns / rows), as the risk of overfitting does.
INPUT_L1_FACTOR, MAX_INPUT_L1 = 0.007, 0.005


def list_networks(
    row_count: int, column_count: int, class_count: int, number_count: int | None = None
) -> list[MlpSpec]:
    """Return networks by priority. The first is fast, and the others differ from it.

    `row_count` is one fold's training rows, and `column_count` the encoded width. `number_count`
    of the columns are numbers, by default all. Each network keeps its best epoch on the eval set,
    and its folds train in one stack whatever their row counts.
    """
    if number_count is None:
        number_count = column_count
    growth = (row_count / REFERENCE_ROW_COUNT) ** 0.3
    update_count = min(REFERENCE_UPDATE_COUNT * growth, MAX_UPDATE_COUNT)
    updates_per_epoch = math.ceil(update_count / EPOCH_COUNT)
    width = 64 if class_count <= MAX_CLASSES_FOR_NARROW_LAYERS else 128
    input_l1 = round(min(INPUT_L1_FACTOR * math.sqrt(column_count / row_count), MAX_INPUT_L1), 6)
    periodic_feature_count = min(4, MAX_PERIODIC_INPUT_COUNT // max(number_count, 1))
    frequency_std = round(FREQUENCY_FACTOR * math.sqrt(row_count / max(number_count, 1)), 2)
    frequency_std = min(max(frequency_std, MIN_FREQUENCY_STD), MAX_FREQUENCY_STD)
    first = MlpSpec(
        scaling="robust",
        input_clip=3,
        periodic_features=periodic_feature_count,
        frequency_std=frequency_std,
        input_scale_rate=20,
        input_scale_l1=input_l1,
        hidden=[width, width],
        init_gain=1.7,
        learning_rate=0.005,
        weight_decay=0.3,
        beta2=0.95,
        schedule="one_cycle",
        batch_size=min(max(128, 2 ** round(math.log2(50 * growth))), 1024, row_count),
        updates_per_epoch=updates_per_epoch,
        epochs=EPOCH_COUNT,
        patience=PATIENCE,
    )
    variations: list[Row] = [
        {},
        # High frequencies fit thresholds and fine detail, as in coordinates.
        {
            "periodic_features": 2 * periodic_feature_count,
            "frequency_std": 2 * frequency_std + 2.5,
            "init_gain": 2.45,
            "learning_rate": 0.01,
            "updates_per_epoch": 2 * updates_per_epoch,
        },
        # A smooth function, which trees approximate badly.
        {
            "scaling": "standard",
            "frequency_std": MIN_FREQUENCY_STD,
            "activation": "silu",
            "hidden": [2 * width] * 2,
            "init_gain": 1.0,
            "input_scale_rate": 5.0,
            "weight_decay": 0.1,
            "dropout": 0.1,
        },
        # Longer training at a higher rate, with stronger regularization.
        {
            "hidden": [2 * width] * 2,
            "frequency_std": 1.5,
            "learning_rate": 0.01,
            "input_scale_l1": 2 * input_l1,
            "dropout": 0.15,
            "updates_per_epoch": 2 * updates_per_epoch,
        },
        # A deeper network with few inputs switched off.
        {
            "activation": "silu",
            "hidden": [2 * width] * 3,
            "init_gain": 2.45,
            "frequency_std": 1.5,
            "input_scale_l1": input_l1 / 4,
            "weight_decay": 1.0,
            "updates_per_epoch": 2 * updates_per_epoch,
        },
    ]
    return [first.model_copy(update=variation).get_effective_spec() for variation in variations]
