"""Parsing a file of predictions that a model outside the service has made."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.data.feature_schema import FeatureSchema, LabelIndex
from heldout_core.data.target import MAX_TARGET_MAGNITUDE
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_count, format_list
from heldout_core.readers.files import read_rows
from heldout_core.readers.options import ReadOptions
from heldout_core.readers.table import ColumnType, Table
from heldout_core.readers.type_inference import match_names

KEY_COLUMN, PREDICTION_COLUMN, PROBABILITY_COLUMN = "row_key", "prediction", "probability"
# As Heldout's predictions name them, or tidymodels, or a shorthand.
PROBABILITY_PREFIX = re.compile(r"(probability|proba|prob|\.pred)[_. ]", re.IGNORECASE)
PROBABILITY_NAME = re.compile("probability|proba|prob", re.IGNORECASE)
# Probabilities that are rounded to two decimals can miss 1 by up to half a step each.
ROUNDING_ERROR, MAX_SUM_ERROR = 0.005, 0.05
# Single precision can exceed the bounds of 0 and 1 by this much.
MAX_BOUND_ERROR = 1e-6
MAX_QUOTED_COUNT, MAX_QUOTED_LENGTH = 5, 40
LABELS_WARNING = (
    "The file has labels and no probabilities, so each label counts as certain. That makes the "
    "loss, ROC AUC and average precision poor, and leaves no threshold to choose."
)


def parse_prediction_file(
    content: bytes, options: ReadOptions, feature_schema: FeatureSchema, keys: Sequence[str]
) -> tuple[Floats, list[str]]:
    """Return the outputs in the order of `keys`, and warnings. Other columns are ignored."""
    # The first pass finds the columns, and the second parses them to their types.
    cells = _read_table(content, options, {KEY_COLUMN: "category"}, feature_schema).frame
    row_indices = _match_keys(cells, keys)
    names = [str(name) for name in cells if name != KEY_COLUMN]

    def read_columns(columns: Sequence[str], column_type: ColumnType) -> pd.DataFrame:
        table = _read_table(content, options, dict.fromkeys(columns, column_type), feature_schema)
        frame = table.frame[list(columns)].iloc[row_indices]
        for name, column in frame.items():
            _check_rows(column.isna().to_numpy(), keys, f"Column '{name}' requires a value")
        return frame

    if probability_columns := _find_probability_columns(names, feature_schema):
        values = read_columns(list(probability_columns.values()), "number").to_numpy(float)
        return _build_probabilities(values, probability_columns, feature_schema, keys), []
    name = _find_prediction_column(names, feature_schema)
    if feature_schema.classes:
        labels = _encode_labels(read_columns([name], "category")[name], feature_schema)
        return np.eye(len(feature_schema.classes))[labels], [LABELS_WARNING]
    outputs = read_columns([name], "number")[name].to_numpy(float)
    requirement = f"Column '{name}' requires a magnitude up to {MAX_TARGET_MAGNITUDE:g}"
    _check_rows(np.abs(outputs) > MAX_TARGET_MAGNITUDE, keys, requirement, outputs)
    return outputs, []


def _read_table(
    content: bytes,
    options: ReadOptions,
    types: dict[str, ColumnType],
    feature_schema: FeatureSchema,
) -> Table:
    # A label is spelled as in the training file, where `None` or `NA` can be a class.
    target_format = feature_schema.formats.get(feature_schema.target)
    formats = {
        name: target_format
        for name, column_type in types.items()
        if target_format and column_type == "category" and name != KEY_COLUMN
    }
    table = read_rows(content, types, options, formats=formats)
    if not isinstance(table, Table):
        raise InvalidInput("The file has images. Upload a table of predictions.", "file")
    return table


def _match_keys(cells: pd.DataFrame, keys: Sequence[str]) -> Ints:
    """Return the file's row index of each of `keys`."""
    if KEY_COLUMN not in cells:
        raise InvalidInput(
            f"The file has no column '{KEY_COLUMN}', only {_quote(list(cells))}. Copy it from the "
            "run's unlabelled rows. Row names need that header too.",
            "file",
        )
    file_keys, expected_keys = pd.Index(cells[KEY_COLUMN]), pd.Index(list(keys))
    if file_keys.hasnans:
        raise InvalidInput(
            f"Column '{KEY_COLUMN}' is empty in {format_count(file_keys.isna().sum(), 'row')}, "
            f"first in data row {file_keys.isna().argmax() + 1:,}.",
            "file",
        )
    problem_keys = {
        "unknown": file_keys.difference(expected_keys, sort=False),
        "repeated": file_keys[file_keys.duplicated()].unique(),
        "missing": expected_keys.difference(file_keys, sort=False),
    }
    problems = [
        f"{format_count(len(values), f'{adjective} key')} ({_quote(values)})"
        for adjective, values in problem_keys.items()
        if len(values)
    ]
    if problems:
        raise InvalidInput(
            f"Column '{KEY_COLUMN}' has {' and '.join(problems)}. It requires each key of this "
            f"run's {len(keys):,} unlabelled rows once.",
            "file",
        )
    return np.asarray(file_keys.get_indexer(expected_keys))


def _find_probability_columns(names: list[str], feature_schema: FeatureSchema) -> dict[int, str]:
    """Return the column names by class index, or nothing if the file has no probabilities."""
    classes = feature_schema.classes
    if not classes:
        return {}
    # tidymodels writes its labels to `.pred_class`.
    labels = {
        name: name[match.end() :]
        for name in names
        if (match := PROBABILITY_PREFIX.match(name)) and name != ".pred_class"
        if name not in feature_schema.columns
    }
    if labels:
        return _match_class_columns(labels, classes)
    names = [name for name in names if name not in feature_schema.columns]
    class_indices = zip(_find_classes(names, classes), names, strict=True)
    columns = {index: name for index, name in class_indices if index is not None}
    # pandas gives the header `0` to an unnamed column, which can have labels.
    is_one_of_two = len(classes) == 2 and len(columns) == len(names) == 1 and names != ["0"]
    if len(columns) == len(classes) or is_one_of_two:
        return columns
    # R's glm predicts the second class and Heldout's positive class is the rarer one, so a guess
    # would invert many files.
    if name := next(filter(PROBABILITY_NAME.fullmatch, names), None):
        raise InvalidInput(
            f"Column '{name}' does not name its class. {_describe_columns(classes)}", "file"
        )
    return {}


def _match_class_columns(labels: dict[str, str], classes: list[str]) -> dict[int, str]:
    """`labels` has the class label in each column name."""
    columns: dict[int, str] = {}
    for name, index in zip(labels, _find_classes([*labels.values()], classes), strict=True):
        if index is None:
            problem = f"Column {_quote([name])} names no class of the target."
        elif index in columns:
            problem = f"Columns {_quote([columns[index], name])} name the same class."
        else:
            columns[index] = name
            continue
        raise InvalidInput(f"{problem} {_describe_columns(classes)}", "file")
    missing_classes = [label for index, label in enumerate(classes) if index not in columns]
    if missing_classes and len(classes) > 2:
        raise InvalidInput(
            f"The file has no probabilities for {_quote(missing_classes)}. "
            f"{_describe_columns(classes)}",
            "file",
        )
    return columns


def _find_classes(labels: Sequence[str], classes: list[str]) -> list[int | None]:
    """Return each label's class index, or None."""

    def mangle_label(label: str) -> str:
        # R replaces these characters in column names. An apostrophe escapes a formula in CSV.
        return re.sub(r"[^\w.]", ".", label.removeprefix("'"))

    label_index = LabelIndex(classes)
    mangled_indices = {mangle_label(label): index for index, label in enumerate(classes)}
    if len(mangled_indices) < len(classes):
        mangled_indices = {}
    # R also prefixes a name that starts with no letter, such as the class 0.
    for name, class_index in list(mangled_indices.items()):
        if not name[:1].isalpha():
            mangled_indices.setdefault(f"X{name}", class_index)
    return [
        index if (index := label_index[label]) >= 0 else mangled_indices.get(mangle_label(label))
        for label in labels
    ]


def _build_probabilities(
    values: Floats, columns: dict[int, str], feature_schema: FeatureSchema, keys: Sequence[str]
) -> Floats:
    for name, column in zip(columns.values(), values.T, strict=True):
        is_outside = np.abs(column - 0.5) > 0.5 + MAX_BOUND_ERROR
        requirement = f"Column '{name}' requires a probability from 0 to 1, not a score or percent"
        _check_rows(is_outside, keys, requirement, column)
    class_count = len(feature_schema.classes)
    probabilities = np.zeros((len(values), class_count))
    probabilities[:, list(columns)] = values.clip(0, 1)
    if len(columns) == 1:
        [index] = columns
        probabilities[:, 1 - index] = 1 - probabilities[:, index]
    sums = probabilities.sum(axis=1)
    tolerance = min(ROUNDING_ERROR * class_count, MAX_SUM_ERROR) + MAX_BOUND_ERROR
    _check_rows(np.abs(sums - 1) > tolerance, keys, "The probabilities must sum to 1", sums)
    return np.asarray(probabilities / sums[:, None])


def _find_prediction_column(names: list[str], feature_schema: FeatureSchema) -> str:
    accepted_names = [PREDICTION_COLUMN, feature_schema.target, ".pred", ".pred_class"]
    matches = match_names(accepted_names, names)
    for name in accepted_names:
        if name in matches:
            return matches[name]
    if len(names) == 1 and names[0] not in feature_schema.columns:
        return names[0]
    suggestion = f"Put the predicted values in a column '{PREDICTION_COLUMN}'."
    if feature_schema.classes:
        suggestion = _describe_columns(feature_schema.classes)
    raise InvalidInput(
        f"The file has no column of predictions, only {_quote([KEY_COLUMN, *names])}. {suggestion}",
        "file",
    )


def _encode_labels(cells: pd.Series[str], feature_schema: FeatureSchema) -> Ints:
    codes, labels = pd.factorize(cells)
    classes = feature_schema.classes
    indices = _find_classes(labels.tolist(), classes)
    if None in indices:
        unknown = [label for label, index in zip(labels, indices, strict=True) if index is None]
        raise InvalidInput(
            f"Column '{cells.name}' has values that are no class of the target: {_quote(unknown)}. "
            f"The classes are {_quote(classes)}. {_describe_columns(classes)}",
            "file",
        )
    return np.array(indices, dtype=np.intp)[codes]


def _describe_columns(classes: list[str]) -> str:
    names = _quote([f"{PROBABILITY_COLUMN}_{label}" for label in classes])
    columns = "one or both of the columns" if len(classes) == 2 else "the columns"
    return f"Give probabilities in {columns} {names}, or labels in '{PREDICTION_COLUMN}'."


def _check_rows(
    is_invalid: Mask, keys: Sequence[str], requirement: str, values: Floats | None = None
) -> None:
    if not is_invalid.any():
        return
    index = int(is_invalid.argmax())
    value = "none" if values is None else f"{values[index]:g}"
    raise InvalidInput(
        f"{requirement}, got {value} for {KEY_COLUMN}='{keys[index]}' "
        f"({is_invalid.sum():,} of {len(keys):,} rows are affected).",
        "file",
    )


def _quote(names: Sequence[object] | pd.Index[str]) -> str:
    quoted = [f"'{str(name)[:MAX_QUOTED_LENGTH]}'" for name in names[: MAX_QUOTED_COUNT + 1]]
    return format_list(quoted, MAX_QUOTED_COUNT)
