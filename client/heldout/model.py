"""An exported model, which predicts locally without a Heldout service."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from heldout.directories import open_directory_zip
from heldout.errors import raise_warnings
from heldout.frames import make_score_frame, move_index_to_columns
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.errors import InvalidInput
from heldout_core.models.backbones.embedding import check_packages
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.preprocessing import to_float32
from heldout_core.readers.options import ReadOptions
from heldout_core.serving import inputs
from heldout_core.serving.export import Export
from heldout_core.serving.labelled_rows import parse_labelled_rows
from heldout_core.serving.predictions import (
    PredictionResult,
    attach_images,
    list_input_warnings,
    predict,
)
from heldout_core.serving.scoring import score_rows

if TYPE_CHECKING:
    import torch

type Data = pd.DataFrame | Sequence[Mapping[str, Any]] | Mapping[str, Any] | str | Path


class Model:
    """Methods accept a DataFrame, a row, a list of rows or a path, and match columns by name.

    For a model of images, the path is an image file, a zip or a directory.
    """

    def __init__(self, content: bytes) -> None:
        self._export = export = Export.from_bytes(content)
        for backbone in export.list_backbones():
            check_packages(backbone)
        self._predictor = export.predictor
        self.card = export.card
        self.classes = export.predictor.feature_schema.typed_classes.tolist()

    @overload
    def predict(
        self, data: Data, *, coverage: None = None, **read_options: Any
    ) -> NDArray[Any]: ...

    @overload
    def predict(self, data: Data, *, coverage: float, **read_options: Any) -> pd.DataFrame: ...

    def predict(
        self, data: Data, *, coverage: float | None = None, **read_options: Any
    ) -> NDArray[Any] | pd.DataFrame:
        """Return regression values, or labels of the training type at the frozen threshold.

        With `coverage`, return the DataFrame of `predict_table`.
        """
        result = self._predict(data, coverage, read_options)
        return result.predictions if coverage is None else _build_frame(result, data)

    def predict_proba(self, data: Data, **read_options: Any) -> NDArray[Any]:
        """Return probabilities (rows, classes), with columns in the order of `classes`."""
        probabilities = self._predict(data, None, read_options).probabilities
        if probabilities is None:
            raise InvalidInput(
                "predict_proba requires task='classification', but task='regression' has no "
                "probabilities. Use predict."
            )
        return probabilities

    def predict_table(
        self, data: Data, *, coverage: float | None = None, **read_options: Any
    ) -> pd.DataFrame:
        """Return the rows' IDs, predictions and probabilities. A DataFrame's index is kept.

        `coverage` adds `prediction_low` and `prediction_high`, or for classes `prediction_set`.
        """
        return _build_frame(self._predict(data, coverage, read_options), data)

    def score(self, data: Data, **read_options: Any) -> pd.DataFrame:
        """Return each metric on later labelled rows, with its interval, beside its test score."""
        rows = parse_labelled_rows(self._export, partial(_parse_inputs, data, read_options))
        scores = score_rows(self._export, rows)
        raise_warnings(scores.warnings)
        return make_score_frame(scores.model_dump())

    def features(self, data: Data, **read_options: Any) -> NDArray[np.float32]:
        """Return the preprocessed rows, which are the input of the network from `to_torch`."""
        parsed_inputs = _parse_inputs(data, read_options, self._predictor.feature_schema)
        raise_warnings(list_input_warnings(self._export, parsed_inputs))
        features = attach_images(self._export, parsed_inputs).compute_features(parsed_inputs.values)
        return np.ascontiguousarray(to_float32(features), dtype=np.float32)

    def to_torch(self) -> torch.nn.Sequential:
        """Return an MLP as torch layers that output logits, or values in the target's units.

        With `log_target`, the output is the natural logarithm of the value.
        """
        from torch import nn

        from heldout_core.models.mlp.torch_modules import build_sequential

        model, arrays = self._predictor.model, self._predictor.arrays
        if not isinstance(model, MlpSpec):
            raise InvalidInput(
                f"to_torch requires an MLP, got family={model.family!r}. Use predict."
            )
        network = build_sequential(model, arrays)
        *_, weight, bias = network.state_dict().values()
        target_scaler = self._predictor.target_scaler
        weight.mul_(target_scaler.scale)
        bias.mul_(target_scaler.scale).add_(target_scaler.mean)
        if target_scaler.min_value == 0:
            network.append(nn.ReLU())
        return network.eval()

    def _predict(
        self, data: Data, coverage: float | None, read_options: dict[str, Any]
    ) -> PredictionResult:
        parsed_inputs = _parse_inputs(data, read_options, self._predictor.feature_schema)
        result = predict(self._export, parsed_inputs, coverage)
        raise_warnings(result.warnings)
        return result


def _build_frame(result: PredictionResult, data: Data) -> pd.DataFrame:
    frame = result.to_frame()
    return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame


def _parse_inputs(
    data: Data, read_options: dict[str, Any], feature_schema: FeatureSchema
) -> inputs.PredictionInputs:
    options = ReadOptions(**read_options)
    if isinstance(data, str | Path) and Path(data).is_dir():
        with open_directory_zip(Path(data)) as file:
            return inputs.parse_file(feature_schema, file.read(), options)
    if isinstance(data, str | Path):
        return inputs.parse_file(feature_schema, Path(data).read_bytes(), options, Path(data).name)
    if isinstance(data, pd.DataFrame):
        columns = {str(name): cells for name, cells in move_index_to_columns(data).items()}
        return inputs.parse_columns(feature_schema, columns, "data", options)
    return inputs.parse_rows(feature_schema, [data] if isinstance(data, Mapping) else data, options)
