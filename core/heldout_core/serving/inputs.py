"""Parsing prediction inputs (rows, columns or a file) into a model's values, by column name."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from heldout_core.arrays import Floats, Values
from heldout_core.data.boolean_validation import validate_booleans
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.image_contents import encode_png
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_list
from heldout_core.readers.columns import Column
from heldout_core.readers.files import read_rows
from heldout_core.readers.image_tables import IMAGE_DTYPE
from heldout_core.readers.images import (
    FILE_NAME_COLUMN,
    IMAGE_COLUMN,
    MAX_PIXEL,
    TARGET,
    UNLABELLED,
)
from heldout_core.readers.number_values import clean_numbers
from heldout_core.readers.options import (
    DEFAULT_FILE_NAME,
    NO_OPTIONS,
    ReadContext,
    Reading,
    ReadOptions,
)
from heldout_core.readers.table import ColumnType, Table
from heldout_core.readers.type_inference import ColumnParser, match_names
from heldout_core.serving.image_inputs import convert_to_arrays, parse_image_cells

IMAGES_REQUIRED = (
    "The model needs images, but `file` is a table. Send an image file, or a zip of images with a "
    "table of any other columns."
)


@dataclass(frozen=True)
class PredictionInputs:
    values: Values
    ids: dict[str, list[Any]]
    warnings: list[str] = field(default_factory=list)
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The typed cells before encoding. For images, only their labels, if the file has any."""


def parse_rows(
    feature_schema: FeatureSchema,
    rows: Sequence[Mapping[str, Any]],
    options: ReadOptions = NO_OPTIONS,
) -> PredictionInputs:
    """A key absent from some rows is a missing value. A column absent from all is an error."""
    input_names = set().union(*rows)
    columns = {
        name: [row.get(name) for row in rows]
        for name in _match_column_names(feature_schema, input_names).values()
    }
    return parse_columns(feature_schema, columns, "rows", options)


def parse_columns(
    feature_schema: FeatureSchema,
    columns: Mapping[str, Any],
    field_path: str,
    options: ReadOptions = NO_OPTIONS,
) -> PredictionInputs:
    """Parse and encode `columns`. Errors are reported against `field_path`."""
    input_names = _find_required_columns(feature_schema, columns, field_path)
    context = ReadContext(
        _apply_training_options(feature_schema, options),
        feature_schema.columns,
        Reading(format="jsonl"),
        {**feature_schema.date_orders},
        feature_schema.formats,
    )
    typed_columns, unparsed_columns = {}, []
    try:
        for name in feature_schema.columns:
            cells = columns[input_names[name]]
            if feature_schema.columns[name] == "image":
                typed_columns[name] = parse_image_cells(name, cells)
                continue
            typed_columns[name] = _convert_json_values(name, cells, feature_schema, context)
            if typed_columns[name] is None:
                unparsed_columns.append(Column.from_cells(name, cells))
        parsed = ColumnParser(unparsed_columns, feature_schema.columns, context).parse_columns()
    except InvalidInput as error:
        raise InvalidInput(error.message, field_path) from None
    typed_columns |= {name: column.values for name, column in parsed.items()}
    utc_offsets = {name: parsed[name].get_utc_offsets() for name in feature_schema.time_zones}
    values, warnings = _encode_columns(feature_schema, typed_columns, utc_offsets, field_path)
    ids = _select_ids(feature_schema, columns, input_names)
    return PredictionInputs(values, ids, context.warnings + warnings, typed_columns)


def _find_required_columns(
    feature_schema: FeatureSchema, input_names: Collection[str], field_path: str
) -> dict[str, str]:
    """Like `_match_column_names`, but raises if a feature column is absent."""
    matches = _match_column_names(feature_schema, input_names)
    if missing_columns := [name for name in feature_schema.columns if name not in matches]:
        missing_names = format_list([repr(name) for name in missing_columns])
        message = f"The model needs the column(s) {missing_names}."
        raise InvalidInput(
            f"{message} Add them to `{field_path}`; a cell may be empty.", field_path
        )
    return matches


def _select_ids(
    feature_schema: FeatureSchema, columns: Mapping[str, Any], input_names: Mapping[str, str]
) -> dict[str, list[Any]]:
    return {
        name: _convert_to_list(columns[input_names[name]])
        for name in feature_schema.identifiers
        if name in input_names
    }


def _encode_columns(
    feature_schema: FeatureSchema,
    typed_columns: dict[str, Any],
    utc_offsets: Mapping[str, Floats],
    field_path: str,
) -> tuple[Values, list[str]]:
    """Return the values (rows, features), and time zone warnings."""
    try:
        booleans = {
            name: validate_booleans(name, typed_columns[name], categories)
            for name, categories in feature_schema.boolean_categories.items()
        }
    except InvalidInput as error:
        raise InvalidInput(error.message, field_path) from None
    values, warnings = feature_schema.encode(typed_columns | booleans, utc_offsets)
    if feature_schema.image_shape:
        has_unit_range = np.all((values >= 0) & (values <= 1))
        if has_unit_range and (feature_schema.scales_binary_pixels or (values % 1).any()):
            values = np.rint(values.astype(np.float32) * MAX_PIXEL)
        pixels = np.nan_to_num(values).clip(0, 255).astype(np.uint8)
        if not np.array_equal(pixels, values):
            invalid_value = values[pixels != values][0]
            message = (
                f"Pixels in `{field_path}` must be integers from 0 to 255, or all from 0 to 1, "
                f"got {invalid_value:g}."
            )
            raise InvalidInput(message, field_path)
        values = pixels
    return values, warnings


def parse_file(
    feature_schema: FeatureSchema,
    content: bytes,
    options: ReadOptions,
    file_name: str = DEFAULT_FILE_NAME,
) -> PredictionInputs:
    """`file_name` becomes the ID of a single image."""
    identifier_types: dict[str, ColumnType] = dict.fromkeys(feature_schema.identifiers, "category")
    options = _apply_training_options(feature_schema, options)
    data = read_rows(
        content,
        identifier_types | feature_schema.columns,
        options,
        feature_schema.date_orders,
        feature_schema.formats,
        file_name,
    )
    if isinstance(data, Table) and data.image_column and feature_schema.image_shape:
        pixels, warnings = convert_to_arrays(
            data.frame[data.image_column].tolist(), feature_schema.image_shape
        )
        ids = {FILE_NAME_COLUMN: data.frame[FILE_NAME_COLUMN].tolist()}
        labels = {TARGET: data.frame[TARGET].to_numpy()} if TARGET in data.types else {}
        return PredictionInputs(pixels, ids, data.warnings + warnings, labels)
    if isinstance(data, Table):
        if feature_schema.image_index is not None and not data.image_column:
            raise InvalidInput(IMAGES_REQUIRED, "file")
        columns: dict[str, Any] = {str(name): cells for name, cells in data.frame.items()}
        if (name := data.image_column) and columns[name].dtype != IMAGE_DTYPE:
            columns[name] = parse_image_cells(name, columns[name])
        input_names = _find_required_columns(feature_schema, columns, "file")
        utc_offsets = {name: data.get_utc_offsets(name) for name in feature_schema.time_zones}
        values, warnings = _encode_columns(feature_schema, columns, utc_offsets, "file")
        ids = _select_ids(feature_schema, columns, input_names)
        return PredictionInputs(values, ids, data.warnings + warnings, columns)
    labels = {} if data.classes == UNLABELLED else {TARGET: np.array(data.classes)[data.labels]}
    if feature_schema.image_index is not None:
        images = {IMAGE_COLUMN: [*map(encode_png, data.pixels)]}
        return parse_columns(feature_schema, images | labels, "file")
    if data.pixels.shape[1:] != feature_schema.image_shape:
        expected_input = (
            f"images of shape {feature_schema.image_shape}"
            if feature_schema.image_shape
            else "a table"
        )
        raise InvalidInput(
            f"The model needs {expected_input}, but `file` has images of shape "
            f"{data.pixels.shape[1:]}.",
            "file",
        )
    if (is_scaled := feature_schema.scales_binary_pixels) is None:
        is_scaled = data.binary_dtype != "integer"
    pixels = (data if is_scaled else data.undo_binary_scaling()).values
    return PredictionInputs(pixels, {}, columns=labels)


def _apply_training_options(feature_schema: FeatureSchema, options: ReadOptions) -> ReadOptions:
    """Fill the unset fields of `options` with the training file's read options."""
    defaults = {
        name: value
        for name, value in feature_schema.marks.items()
        if getattr(options, name) is None
    }
    return options.model_copy(update=defaults) if defaults else options


def _match_column_names(
    feature_schema: FeatureSchema, input_names: Collection[str]
) -> dict[str, str]:
    """Map each feature or identifier column to its name in `input_names`, if present."""
    return match_names([*feature_schema.columns, *feature_schema.identifiers], input_names)


def _convert_json_values(
    name: str, cells: Any, feature_schema: FeatureSchema, context: ReadContext
) -> Any:
    """Convert a list of JSON values without pandas, whose overhead exceeds the prediction time.

    Return None if `cells` require parsing.
    """
    if isinstance(cells, list) and context.options.missing is None:
        column_type = feature_schema.columns[name]
        cell_types = set(map(type, cells)) - {type(None)}
        if column_type == "number" and cell_types <= {int, float}:
            with suppress(OverflowError):
                return clean_numbers(name, np.array(cells, dtype=float), None, context)[0]
        if column_type == "category" and cell_types <= {str}:
            texts = [cell and cell.strip() for cell in cells]
            markers = {"", "?", *context.get_format(name).missing}
            return np.array([None if text in markers else text for text in texts], dtype=object)
    return None


def _convert_to_list(column: Any) -> list[Any]:
    return column if isinstance(column, list) else column.to_numpy(object, na_value=None).tolist()
