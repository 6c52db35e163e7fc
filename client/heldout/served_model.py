"""A fitted model on a service."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

import httpx

from heldout.connection import Connection, Json, build_path
from heldout.errors import raise_warnings
from heldout.frames import make_frame, make_score_frame
from heldout.sources import ReadOptions, Table, open_multipart_form

if TYPE_CHECKING:
    import pandas as pd

Format = Literal["json", "csv", "parquet", "xlsx"]
COVERAGE_COLUMNS = "prediction_low", "prediction_high", "prediction_set"


class ServedModel:
    """Only a finalist of a test evaluation can predict, be exported or show its card."""

    def __init__(self, connection: Connection, model_id: str) -> None:
        self.id = model_id
        self._connection = connection
        self._path = build_path("models", model_id)

    def __repr__(self) -> str:
        return f"<ServedModel {self.id}>"

    def row(self) -> Json:
        """The model's hyperparameters and scores."""
        return dict(self._connection.request_json("GET", self._path)["row"])

    def history(self) -> pd.DataFrame:
        return make_frame(self._connection.request_json("GET", self._path)["history"])

    def validation_predictions(self, limit: int | None = None) -> pd.DataFrame:
        """The worst errors first."""
        return make_frame(self.fetch("validation-predictions", limit=limit).json())

    def explain(self) -> Json:
        """Weak `segments`, `label_issues`, `per_class` scores and `confusion`, on held-out rows."""
        return dict(self.fetch("explanation").json())

    def coefficients(self) -> pd.DataFrame:
        """A linear model's weights, the largest first."""
        return make_frame(self.fetch("coefficients").json())

    def card(self) -> Json:
        return dict(self.fetch("card").json())

    def predict(
        self, table: Table, *, coverage: float | None = None, **options: Unpack[ReadOptions]
    ) -> pd.DataFrame:
        """The rows' IDs, `prediction` and probabilities. A DataFrame's index is kept.

        For a model of images, `table` is the path of an image file, a zip or a directory.
        `coverage` adds `prediction_low` and `prediction_high`, or for classes `prediction_set`.
        """
        response = self.send_rows(table, "json", coverage=coverage, **options).json()
        raise_warnings(response["warnings"])
        columns = {"prediction": response["predictions"]}
        columns |= {name: response[name] for name in COVERAGE_COLUMNS if name in response}
        names = response["probability_columns"]
        probabilities = response["probabilities"] or ()
        for name, *values in zip(names, *probabilities, strict=True):
            columns[name] = values
        ids = {
            f"{name} (id)" if name in columns else name: cells
            for name, cells in response["ids"].items()
        }
        predictions = make_frame(ids | columns)
        if not isinstance(table, str | os.PathLike) and len(table) == len(predictions):
            predictions.index = table.index
        return predictions

    def score(self, table: Table, **options: Unpack[ReadOptions]) -> pd.DataFrame:
        """Each metric on later labelled rows, with its interval, beside its test score."""
        scores = self.request_scores(table, **options)
        raise_warnings(scores["warnings"])
        return make_score_frame(scores)

    def request_scores(self, table: Table, **options: Unpack[ReadOptions]) -> Json:
        """The service's JSON for `score`."""
        with open_multipart_form(table, options) as request:
            return self._connection.request_json("POST", f"{self._path}/scores", **request)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Save one file, which `heldout.load_model` runs with no service."""
        content = self.fetch("export").content
        Path(path).write_bytes(content)
        return Path(path)

    def fetch(self, part: str, **query: Any) -> httpx.Response:
        """Send a GET request for the model's subresource `part`."""
        params = {name: value for name, value in query.items() if value is not None}
        return self._connection.request("GET", f"{self._path}/{part}", params=params)

    def send_rows(
        self,
        table: Table,
        format: Format,
        *,
        coverage: float | None = None,
        **options: Unpack[ReadOptions],
    ) -> httpx.Response:
        """The response with the predictions. Its `content` is a file in `format`."""
        with open_multipart_form(table, options) as request:
            path = f"{self._path}/predictions"
            params = {"format": format} | ({} if coverage is None else {"coverage": coverage})
            return self._connection.request("POST", path, params=params, **request)


def list_model_ids(models: Iterable[ServedModel | str]) -> list[str]:
    if isinstance(models, str | ServedModel):
        models = [models]
    return [model.id if isinstance(model, ServedModel) else model for model in models]
