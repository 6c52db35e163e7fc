"""Preparing a run's rows from a table that has an image column."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Ints
from heldout_core.data.image_groups import resolve_image_groups
from heldout_core.data.near_duplicates import group_image_values
from heldout_core.data.preparation import PreparedData, prepare_table
from heldout_core.data.row_keys import encode_groups
from heldout_core.data.spec import AUTO, DataSpec, SplitSpec
from heldout_core.data.split import PART_ALIASES, PARTS, PreviousSplitLoader, read_split_column
from heldout_core.data.split_rule import DUPLICATE_GROUP_COLUMN, has_enough_groups_per_class
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_list
from heldout_core.readers.images import FILE_NAME_COLUMN, IMAGE_COLUMN, SPLIT_COLUMN, TARGET
from heldout_core.readers.table import Table
from heldout_core.schema import Finding

_GROUP_NAME = re.compile(r"(?i)group([-_ ]?id)?")
VALIDATION_AS_TEST = Finding(
    code="validation_as_test",
    message="The images have a validation part and no test part. So that part is sealed for the "
    "test, and models are compared on some of the training images.",
)


def prepare_image_table(
    table: Table,
    spec: DataSpec,
    test: Table | None = None,
    load_previous_split: PreviousSplitLoader | None = None,
) -> PreparedData:
    """Like `prepare_table`, with defaults from the columns, and near-duplicates kept together."""
    if test and not test.image_column:
        message = "`dataset` has image files, but `split.test_dataset` has none. Upload a zip."
        raise InvalidInput(message, "split.test_dataset")
    if any(table.find_column(name, "features") == FILE_NAME_COLUMN for name in spec.features or ()):
        message = f"'{FILE_NAME_COLUMN}' is an ID whose directory often is the label."
        raise InvalidInput(f"{message} Remove it from features.", "features")
    target = _choose_target(table, spec)
    split_spec = _apply_split_defaults(table, target, spec.split)
    warnings = [*table.warnings, *(test.warnings if test else ())]
    findings = [Finding(code="reading_warnings", message=" ".join(warnings))] if warnings else []
    spec = spec.model_copy(update={"target": target, "split": split_spec})
    if target != TARGET and TARGET in table.types and spec.features is None:
        # It may be the name of a directory, which new images do not have.
        spec = spec.model_copy(update={"exclude": [*spec.exclude, TARGET]})
    is_test = np.zeros(len(table.frame), dtype=bool)
    if split_spec.column:
        column = table.find_column(split_spec.column, "split.column")
        parts = read_split_column(table, column)
        if {*parts} == {"train", "validation"}:
            parts = parts.replace("validation", "test")
            findings.append(VALIDATION_AS_TEST)
            table = _assign_column(table, column, parts)
        is_test = (parts == "test").to_numpy()
    images, near_groups = table.frame[IMAGE_COLUMN], table.duplicate_groups
    if test:
        images, near_groups = pd.concat([images, test.frame[IMAGE_COLUMN]]), None
    padding = 0, len(images) - len(table.frame)
    image_groups = resolve_image_groups(
        group_image_values(images.tolist()) if near_groups is None else near_groups,
        pd.factorize(images)[0],
        np.pad(_encode_strata(table, target), padding),
        np.pad(is_test, padding, constant_values=True),
        split_spec,
    )
    groups, test_groups = np.split(
        image_groups.get_split_groups(split_spec).astype(float), [len(table.frame)]
    )
    prepared = prepare_table(
        _assign_column(table, DUPLICATE_GROUP_COLUMN, groups),
        spec,
        test and _assign_column(test, DUPLICATE_GROUP_COLUMN, test_groups),
        load_previous_split,
    )
    unsealed_groups = image_groups.groups[table.find_rows(prepared.identities.index)]
    return replace(
        prepared,
        unsealed=replace(prepared.unsealed, duplicate_groups=unsealed_groups),
        sealed=replace(prepared.sealed, notes=[*prepared.sealed.notes, *image_groups.test_notes]),
        findings=[*image_groups.findings, *findings, *prepared.findings],
    )


def _assign_column(table: Table, name: str, cells: Floats | pd.Series[str]) -> Table:
    return replace(table, frame=table.frame.assign(**{name: cells}))


def _choose_target(table: Table, spec: DataSpec) -> str:
    reserved_names = IMAGE_COLUMN, FILE_NAME_COLUMN
    if spec.target is not None:
        if (target := table.find_column(spec.target, "target")) in reserved_names:
            message = f"target='{target}' identifies the image. Name the column to predict."
            raise InvalidInput(message, "target")
        return target
    names = [name for name in table.types if name not in (*reserved_names, SPLIT_COLUMN)]
    candidates = [name for name in names if name.casefold() == TARGET] or names
    if len(candidates) != 1:
        raise InvalidInput(
            f"target is required, since the images have no column '{TARGET}'. Their other columns "
            f"are: {format_list(names) or 'none'}.",
            "target",
        )
    return candidates[0]


def _apply_split_defaults(table: Table, target: str, spec: SplitSpec) -> SplitSpec:
    """Follow the columns `split` and `group`, unless `spec` sets their fields."""
    fields = {}
    if (
        "column" not in spec.model_fields_set
        and not spec.test_dataset
        and SPLIT_COLUMN in table.types
    ):
        parts = table.frame[SPLIT_COLUMN].astype("str").str.lower().replace(PART_ALIASES)
        if target != SPLIT_COLUMN and {"train"} < {*parts} <= {*PARTS}:
            fields["column"] = SPLIT_COLUMN
    for name in table.types if spec.group == AUTO else ():
        if name != target and _GROUP_NAME.fullmatch(name):
            strata = pd.Series(_encode_strata(table, target))
            if has_enough_groups_per_class(encode_groups(table.frame, [name]), strata):
                fields["group"] = name
    return spec.model_copy(update=fields)


def _encode_strata(table: Table, target: str) -> Ints:
    """Numbers with mostly distinct values are a regression's target, which has one stratum."""
    strata = pd.factorize(table.frame[target])[0]
    is_amount = table.types[target] == "number" and 3 * strata.max() > len(strata)
    return np.zeros_like(strata) if is_amount else strata
