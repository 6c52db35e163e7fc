"""From a set of images and a spec to a run's unsealed and sealed rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from heldout_core.data.duplicates import group_equal_rows
from heldout_core.data.feature_schema import Feature, FeatureSchema
from heldout_core.data.image_groups import ImageGroups, resolve_image_groups
from heldout_core.data.label_types import infer_label_type
from heldout_core.data.near_duplicates import group_pixel_arrays
from heldout_core.data.preparation import PreparedData, detect_overlaps, resolve_display_names
from heldout_core.data.rows import SealedRows, UnsealedRows
from heldout_core.data.spec import AUTO, DataSpec, SplitSpec
from heldout_core.data.split import PreviousSplitLoader, split_rows
from heldout_core.data.split_rule import DUPLICATE_GROUP_COLUMN, SplitRule
from heldout_core.data.target import choose_positive, choose_task, detect_imbalance
from heldout_core.errors import InvalidInput
from heldout_core.readers.images import GROUP_COLUMN, TARGET, Images, uses_full_range
from heldout_core.readers.table import Table
from heldout_core.schema import Finding


def prepare_images(
    images: Images, spec: DataSpec, load_previous_split: PreviousSplitLoader | None = None
) -> PreparedData:
    """Split an image set. Pixels stay uint8, an eighth of float64's size, until preprocessing."""
    _check_spec(images, spec)
    published_test = np.arange(images.train_images, len(images.labels))
    table, image_groups = _build_split_table(images, spec.split)
    test_frame = table.frame.iloc[published_test]
    table = replace(table, frame=table.frame.iloc[: images.train_images])
    task = choose_task(table, TARGET, "classification")[0]
    group = GROUP_COLUMN if images.group_names and spec.split.group else None
    rule = SplitRule(TARGET, task, spec.split.model_copy(update={"group": group, "time": None}), {})
    split = split_rows(table, rule, len(published_test) > 0, load_previous_split)
    train, validation, test = split.parts
    unsealed_indices = np.append(train, validation)
    findings = [*(image_groups.findings if image_groups else ()), *split.findings]
    notes = image_groups.test_notes if image_groups else []
    groups = split.splitter.groups
    unsealed_groups, test_groups = (
        (None, None) if groups is None else np.split(groups, [len(unsealed_indices)])
    )
    if len(published_test):
        test, test_groups = published_test, None
        if image_groups:
            test_groups = rule.build_splitter(test_frame)[0].groups
            overlap_findings = detect_overlaps(table.frame, test_frame, rule)
            findings += overlap_findings
            notes = [*notes, *(finding.message for finding in overlap_findings)]
        message = f"The set's own {len(test):,} test images are sealed, whatever split.test says."
        findings = [Finding(code="published_test_set", message=message), *findings]
    # Classes that only test images have come last, and are not in the feature schema.
    is_unsealed_class = (
        np.bincount(images.labels[unsealed_indices], minlength=len(images.classes)) > 0
    )
    class_order = np.argsort(~is_unsealed_class, kind="stable")
    labels = np.argsort(class_order)[images.labels]
    all_classes = [images.classes[index] for index in class_order]
    classes = all_classes[: is_unsealed_class.sum()]
    feature_schema = FeatureSchema(
        target=TARGET,
        classes=classes,
        label_type=infer_label_type(classes),
        positive=choose_positive(classes, labels[train], spec.positive),
        features=[Feature(name=name) for name in images.get_pixel_names()],
        display_names=resolve_display_names(spec, table, classes),
        image_shape=images.pixels.shape[1:],
        scales_binary_pixels=uses_full_range(images.pixels[train]),
    )
    rows = UnsealedRows(
        feature_schema,
        images.values[unsealed_indices],
        labels[unsealed_indices],
        len(train),
        unsealed_groups,
        duplicate_groups=image_groups.groups[unsealed_indices] if image_groups else None,
    )
    return PreparedData(
        rows,
        SealedRows(all_classes, images.values[test], labels[test], test_groups, notes=notes),
        [*findings, *detect_imbalance(rows)],
        rule,
        [train, validation, test],
        pd.DataFrame(index=unsealed_indices + 1),
        detect_imbalance(rows),
    )


def _check_spec(images: Images, spec: DataSpec) -> None:
    if spec.split.group_columns not in ([], [GROUP_COLUMN] if images.group_names else []):
        raise InvalidInput(
            f"split.group={spec.split.group!r} is not a column of this image set. An .npz file "
            f"names its groups in the array `groups`, which becomes the column '{GROUP_COLUMN}'.",
            "split.group",
        )
    for field, is_set in (
        ("target", spec.target not in (None, TARGET)),
        ("task", spec.task == "regression"),
        ("features", spec.features),
        ("exclude", spec.exclude),
        ("weight", spec.weight is not None),
        ("split.column", spec.split.column),
        ("split.time", spec.split.time not in (None, AUTO)),
        ("split.adjacent_rows", spec.split.adjacent_rows == "together"),
    ):
        if is_set:
            message = (
                f"This value of {field} does not apply to an image set, which classifies "
                f"'{TARGET}' from all pixels. Remove {field}."
            )
            raise InvalidInput(message, field)


def _build_split_table(images: Images, spec: SplitSpec) -> tuple[Table, ImageGroups | None]:
    """Return the columns that decide the split, and the near-duplicates among them.

    Without near-duplicates, named groups and copies in the test images, exact copies follow the
    rule for a table's rows. So do those of built-in sets and of format 1.
    """
    table, near_groups = images.to_table(), images.duplicate_groups
    if near_groups is None:
        return table, None
    exact_groups = group_equal_rows(table.frame.drop(columns=TARGET))
    is_test = np.arange(len(near_groups)) >= images.train_images
    image_groups = resolve_image_groups(near_groups, exact_groups, images.labels, is_test, spec)
    if near_groups.max() == exact_groups.max() and not (
        images.group_names or image_groups.test_notes
    ):
        return table, None
    columns: dict[str, Any] = {DUPLICATE_GROUP_COLUMN: image_groups.get_split_groups(spec)}
    if images.group_names:
        columns[GROUP_COLUMN] = images.group_names
    return replace(table, frame=table.frame.assign(**columns)), image_groups


def append_test_images(images: Images, test: Images) -> Images:
    """Return `images` with all images of `test` appended as its test images."""
    if images.train_images < len(images.labels):
        raise InvalidInput(
            f"dataset already has {len(images.labels) - images.train_images:,} test images. "
            "Remove split.test_dataset.",
            "split.test_dataset",
        )
    if images.pixels.shape[1:] != test.pixels.shape[1:]:
        raise InvalidInput(
            f"split.test_dataset must have the image shape of dataset, {images.pixels.shape[1:]}, "
            f"got {test.pixels.shape[1:]}.",
            "split.test_dataset",
        )
    classes = list(dict.fromkeys([*images.classes, *test.classes]))
    class_indices = np.array([classes.index(label) for label in test.classes])
    if images.group_names and not test.group_names:
        message = "dataset has the array `groups`, but split.test_dataset does not. Add it."
        raise InvalidInput(message, "split.test_dataset")
    if not uses_full_range(images.pixels):
        test = test.undo_binary_scaling()
    pixels = np.concatenate([images.pixels, test.pixels])
    return Images(
        pixels,
        np.append(images.labels, class_indices[test.labels]),
        classes,
        len(images.labels),
        images.group_names and [*images.group_names, *(test.group_names or ())],
        None if images.duplicate_groups is None else group_pixel_arrays(pixels),
    )
