"""Converting the stored arrays of a model of format 1 or 2. Predictions are unchanged.

In those formats, every family uses `DenseEncoder` without bounds or supervised scores.
"""

from collections.abc import Iterable

import numpy as np

from heldout_core.arrays import Arrays, Floats, Ints, add_prefix, strip_prefix
from heldout_core.errors import InvalidInput
from heldout_core.models.encoders import dense
from heldout_core.models.encoders.target import TargetScaler
from heldout_core.models.trees.booster import DAMAGED_MESSAGE, compute_exponents, save_booster

TREE_FIELDS = "splits", "leaves", "features", "thresholds", "values"


def convert_model_arrays(arrays: Arrays) -> Arrays:
    """Return `arrays` in the current format. Arrays already in that format are unchanged."""
    preprocessing = strip_prefix("preprocessing", arrays)
    if not preprocessing:
        return arrays
    encoder_arrays = {
        "numeric_columns": preprocessing["numeric"],
        "fill_values": preprocessing["fills"],
        "bounds": dense.build_infinite_bounds(len(preprocessing["numeric"])),
        "indicators": preprocessing["indicators"],
        "means": preprocessing["means"],
        "factors": preprocessing["factors"],
    }
    model_arrays = {
        name: array for name, array in arrays.items() if not name.startswith("preprocessing.")
    }
    if "splits" in model_arrays:
        trees = {name: model_arrays.pop(name) for name in TREE_FIELDS}
        model_arrays |= _convert_trees(
            trees, len(preprocessing["means"]), len(model_arrays["start"])
        )
    return (
        model_arrays
        | add_prefix(dense.DenseEncoder.prefix, encoder_arrays)
        | TargetScaler(*preprocessing["target"]).save()
    )


def _convert_trees(trees: Arrays, feature_count: int, output_count: int) -> Arrays:
    """Convert to LightGBM's model text. Each array in `trees` is concatenated over all trees."""
    split_counts, leaves, features, thresholds, values = (trees[name] for name in TREE_FIELDS)
    _check_trees(trees, feature_count)
    magnitudes = np.zeros(feature_count)
    np.maximum.at(magnitudes, features, np.abs(thresholds))
    exponents = compute_exponents(magnitudes)
    thresholds = np.ldexp(thresholds, exponents[features])
    sections = [
        f"tree\nversion=v4\nnum_class={output_count}\nnum_tree_per_iteration={output_count}\n"
        f"label_index=0\nmax_feature_idx={feature_count - 1}\n"
        f"feature_names={_join_values(range(feature_count))}\n"
        f"feature_infos={_join_values(['none'] * feature_count)}\n"
    ]
    start = 0
    for tree_index, split_count in enumerate(split_counts.tolist()):
        splits = slice(start, start + split_count)
        leaf_values = values[start + tree_index : start + tree_index + split_count + 1]
        body = _format_tree(leaves[splits], features[splits], thresholds[splits], leaf_values)
        sections.append(f"Tree={tree_index}\n{body}\n")
        start += split_count
    model_text = "\n".join([*sections, "end of trees\n"]) if len(split_counts) else ""
    return save_booster(model_text, exponents)


def _check_trees(trees: Arrays, feature_count: int) -> None:
    """Validate lengths and indices, since LightGBM does not and an export is untrusted input."""
    split_counts, leaves, features, thresholds, values = (trees[name] for name in TREE_FIELDS)
    lengths = {len(leaves), len(features), len(thresholds), len(values) - len(split_counts)}
    if lengths != {split_counts.sum()} or (split_counts < 0).any():
        raise InvalidInput(DAMAGED_MESSAGE)
    tree_starts = np.repeat(split_counts.cumsum() - split_counts, split_counts)
    leaf_exists = (leaves >= 0) & (leaves <= np.arange(len(leaves)) - tree_starts)
    if not np.all(leaf_exists & (features >= 0) & (features < feature_count)):
        raise InvalidInput(DAMAGED_MESSAGE)


def _format_tree(leaves: Ints, features: Ints, thresholds: Floats, leaf_values: Floats) -> str:
    """Split s moved the rows of `leaves[s]` above its threshold to leaf s + 1.

    LightGBM lists each split's two children instead, and writes leaf k as ~k.
    """
    children = np.empty((2, len(leaves)), dtype=np.int64)
    parent_slots: dict[int, tuple[int, int]] = {}
    for split_index, leaf_index in enumerate(leaves.tolist()):
        if leaf_index in parent_slots:
            children[parent_slots[leaf_index]] = split_index
        children[:, split_index] = ~leaf_index, ~(split_index + 1)
        parent_slots[leaf_index], parent_slots[split_index + 1] = (0, split_index), (1, split_index)
    fields = {
        "num_leaves": [len(leaf_values)],
        "num_cat": [0],
        "split_feature": features.tolist(),
        "threshold": thresholds.tolist(),
        "decision_type": [0] * len(leaves),
        "left_child": children[0].tolist(),
        "right_child": children[1].tolist(),
        "leaf_value": leaf_values.tolist(),
        "shrinkage": [1],
    }
    return "".join(f"{name}={_join_values(values)}\n" for name, values in fields.items())


def _join_values(values: Iterable[object]) -> str:
    return " ".join(map(str, values))
