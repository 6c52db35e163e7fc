"""Storage outside the database, at the paths in `layout`. Nothing is pickled."""

import hashlib
import logging
from collections.abc import Buffer, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from heldout_core.arrays import Arrays, Floats, Ints, decode_json_array, encode_json_array
from heldout_core.data.conversion import convert_stored_keys
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.hashing import Hashes
from heldout_core.data.preparation import PreparedData
from heldout_core.data.rows import SealedRows, UnsealedRows
from heldout_core.data.split import PARTS
from heldout_core.data.text_values import extract_numbers, find_text_columns, insert_texts
from heldout_core.errors import Conflict
from heldout_core.models.conversion import convert_model_arrays
from heldout_core.plotting.artifacts import Artifacts, get_stored_name, render_content
from heldout_core.plotting.plots import Plot
from heldout_core.readers.column_format import ColumnFormat
from heldout_core.readers.images import Images
from heldout_core.readers.table import Table
from heldout_core.store import layout
from heldout_core.store.array_files import StoredArray, decode_arrays, encode_arrays
from heldout_core.store.blobs import Blobs
from heldout_core.store.images import RunImageStore
from heldout_core.store.outages import AccessDenied, Outage, format_with_cause

logger = logging.getLogger(__name__)
# The fields of a `Table` that are stored as Parquet bytes within its arrays.
_CELL_FRAMES = ("source_cells", "identity_cells", "original_cells")


class FileStore:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs

    @contextmanager
    def guard_writes(self, check: Callable[[], None]) -> Iterator[None]:
        """Within the block, call `check` just before each write. An exception cancels the write."""
        previous_guard, self.blobs.guard = self.blobs.guard, check
        try:
            yield
        finally:
            self.blobs.guard = previous_guard

    def save_dataset(self, dataset_id: str, data: Table | Images) -> None:
        self._check_dataset_directory(f"datasets/{dataset_id}")
        if isinstance(data, Images):
            self._save_fields(f"datasets/{dataset_id}/about", data, {})
            return
        # Floats compress poorly, and a single array avoids Parquet's per-column overhead.
        numbers = list(data.numbers.values()) or np.empty((0, len(data.frame)))
        self._save_fields(
            f"datasets/{dataset_id}/about",
            data,
            {"frame": numbers},
            formats={
                name: column_format.model_dump(exclude_defaults=True)
                for name, column_format in data.formats.items()
            },
            **{name: _encode_frame(getattr(data, name)) for name in _CELL_FRAMES},
        )
        self._save_frame(f"datasets/{dataset_id}/table", data.frame.select_dtypes(exclude=float))

    def load_table(self, dataset_id: str) -> Table:
        table_fields = self._load_fields(f"datasets/{dataset_id}/about")
        numeric_names = [
            name for name, column_type in table_fields["types"].items() if column_type == "number"
        ]
        numeric_frame = pd.DataFrame(table_fields.pop("frame").T, columns=numeric_names, copy=False)
        other_frame = self._load_frame(f"datasets/{dataset_id}/table")
        frame = (
            pd.concat([numeric_frame, other_frame], axis=1)
            if len(other_frame.columns)
            else numeric_frame
        )
        for name in _CELL_FRAMES:
            table_fields[name] = _decode_frame(table_fields.get(name))
        stored_formats = table_fields.pop("formats", {})
        formats = {name: ColumnFormat(**values) for name, values in stored_formats.items()}
        return Table(frame[[*table_fields["types"]]], formats=formats, **table_fields)

    def load_images(self, dataset_id: str) -> Images:
        return Images(**self._load_fields(f"datasets/{dataset_id}/about"))

    def save_source_file(self, dataset_id: str, content: bytes) -> None:
        self._write_file(f"datasets/{dataset_id}/source.bin", content)

    def load_source_file(self, dataset_id: str) -> bytes:
        return self.blobs.read(f"datasets/{dataset_id}/source.bin")

    def save_row_ids(self, dataset_id: str, row_ids: Hashes) -> None:
        self._save_arrays(f"datasets/{dataset_id}/row-names", {"rows": row_ids})

    def load_row_ids(self, dataset_id: str) -> Hashes:
        return self._load_arrays(f"datasets/{dataset_id}/row-names")["rows"]

    def delete_dataset(self, dataset_id: str) -> None:
        self._delete_files(f"datasets/{dataset_id}")

    def save_aliases(self, fingerprint: int, content_ids: Hashes, inherited_ids: Hashes) -> None:
        self._save_arrays(
            f"ledger/aliases/{fingerprint}", {"pairs": np.stack([content_ids, inherited_ids])}
        )

    def load_aliases(self, fingerprint: int) -> Hashes:
        """Return (2, rows): an edited table's content-based row ids, and the inherited ids."""
        with suppress(FileNotFoundError):
            return self._load_arrays(f"ledger/aliases/{fingerprint}")["pairs"]
        return np.empty((2, 0), dtype=np.uint64)

    def save_split(self, digest: str, parts: list[Hashes]) -> None:
        self._save_arrays(f"ledger/splits/{digest}", dict(zip(PARTS, parts, strict=True)))

    def load_split(self, digest: str) -> list[Hashes]:
        arrays = self._load_arrays(f"ledger/splits/{digest}")
        return [arrays[part] for part in PARTS]

    def save_rows(self, run_id: str, prepared: PreparedData) -> None:
        schema_fields = prepared.unsealed.feature_schema.model_dump()
        try:
            self._save_row_fields(
                f"runs/{run_id}/unsealed", prepared.unsealed, feature_schema=schema_fields
            )
            self._save_row_fields(f"runs/{run_id}/sealed", prepared.sealed)
            self._save_frame(f"runs/{run_id}/identities", prepared.identities)
            if encoding := prepared.unsealed.feature_schema.image_encoding:
                RunImageStore(self.blobs, run_id, encoding).save_contents(prepared.image_contents)
            if not prepared.feature_cells.empty:
                self._save_frame(f"runs/{run_id}/sealed-cells", prepared.feature_cells)
        except Outage:
            with suppress(AccessDenied):
                self.delete_run(run_id)
            raise

    def load_unsealed_rows(self, run_id: str) -> UnsealedRows:
        row_fields = convert_stored_keys(self._load_row_fields(f"runs/{run_id}/unsealed"))
        feature_schema = FeatureSchema(**row_fields.pop("feature_schema"))
        if encoding := feature_schema.image_encoding:
            row_fields["images"] = RunImageStore(self.blobs, run_id, encoding)
        return UnsealedRows(feature_schema, **row_fields)

    def load_sealed_rows(self, run_id: str) -> SealedRows:
        return SealedRows(**self._load_row_fields(f"runs/{run_id}/sealed"))

    def load_feature_cells(self, run_id: str) -> pd.DataFrame:
        """Return `PreparedData.feature_cells`, which includes cells of the sealed rows."""
        with suppress(FileNotFoundError):
            return self._load_frame(f"runs/{run_id}/sealed-cells")
        return pd.DataFrame()

    def load_identities(self, run_id: str) -> pd.DataFrame:
        content = pa.BufferReader(self.blobs.read(f"runs/{run_id}/identities.parquet"))
        if (table := pq.read_table(content)).num_columns:
            return pd.DataFrame(table.to_pandas())
        # A RangeIndex is stored as metadata only, and pyarrow drops it if there is no column.
        [index] = table.schema.pandas_metadata["index_columns"]
        return pd.DataFrame(index=range(index["start"], index["stop"], index["step"]))

    def save_original_cells(self, run_id: str, cells: pd.DataFrame) -> None:
        if not cells.empty:
            self._save_frame(f"runs/{run_id}/original-cells", cells)

    def load_original_cells(self, run_id: str) -> pd.DataFrame:
        """They include cells of the sealed rows."""
        with suppress(FileNotFoundError):
            return self._load_frame(f"runs/{run_id}/original-cells")
        return pd.DataFrame()

    def save_grouping(self, run_id: str, grouping: pd.DataFrame) -> None:
        self._save_frame(f"runs/{run_id}/grouping", grouping)

    def load_grouping(self, run_id: str) -> pd.DataFrame:
        return self._load_frame(f"runs/{run_id}/grouping")

    def save_model(self, run_id: str, key: str, arrays: Arrays) -> None:
        self._save_arrays(f"runs/{run_id}/models/{key}", arrays)

    def load_model(self, run_id: str, key: str) -> Arrays:
        return convert_model_arrays(self._load_arrays(f"runs/{run_id}/models/{key}"))

    def delete_model(self, run_id: str, key: str) -> None:
        for directory in "models", "predictions", "training-predictions", "sealed-predictions":
            self._delete_files(f"runs/{run_id}/{directory}/{key}.safetensors")

    def save_predictions(self, run_id: str, key: str, indices: Ints, outputs: Floats) -> None:
        arrays: Arrays = {"indices": indices, "outputs": outputs}
        self._save_arrays(f"runs/{run_id}/predictions/{key}", arrays)

    def load_predictions(self, run_id: str, key: str) -> tuple[Ints, Floats]:
        arrays = self._load_arrays(f"runs/{run_id}/predictions/{key}")
        return arrays["indices"], arrays["outputs"]

    def list_prediction_keys(self, run_id: str) -> list[str]:
        paths = layout.list_owned_files(self.blobs, f"runs/{run_id}/predictions")
        return [PurePosixPath(path).stem for path in paths]

    def delete_predictions(self, run_id: str, key: str) -> None:
        self._delete_files(f"runs/{run_id}/predictions/{key}.safetensors")

    def save_training_predictions(
        self, run_id: str, key: str, indices: Ints, outputs: Floats
    ) -> None:
        """Store an external fit's outputs for its own training rows, or a sample of them."""
        arrays: Arrays = {"indices": indices, "outputs": outputs}
        self._save_arrays(f"runs/{run_id}/training-predictions/{key}", arrays)

    def load_training_predictions(self, run_id: str, key: str) -> tuple[Ints, Floats]:
        arrays = self._load_arrays(f"runs/{run_id}/training-predictions/{key}")
        return arrays["indices"], arrays["outputs"]

    def save_sealed_predictions(self, run_id: str, key: str, outputs: Floats) -> None:
        """Store an external fit's unscored outputs, in the stored order of the sealed rows."""
        self._save_arrays(f"runs/{run_id}/sealed-predictions/{key}", {"outputs": outputs})

    def load_sealed_predictions(self, run_id: str, key: str) -> Floats:
        """Only the test evaluation may call this."""
        return self._load_arrays(f"runs/{run_id}/sealed-predictions/{key}")["outputs"]

    def has_sealed_predictions(self, run_id: str, key: str) -> bool:
        path = f"runs/{run_id}/sealed-predictions/{key}.safetensors"
        return path in self.blobs.list_files(path)

    def save_champion_outputs(self, run_id: str, outputs: Floats) -> None:
        """Store the champion's outputs for the test rows, which a share's leaderboard pairs."""
        self._save_arrays(f"runs/{run_id}/champion-outputs", {"outputs": outputs})

    def load_champion_outputs(self, run_id: str) -> Floats:
        return self._load_arrays(f"runs/{run_id}/champion-outputs")["outputs"]

    def save_prediction_request(self, run_id: str, request_id: str, arrays: Arrays) -> None:
        """Requests and their outputs are temporary, so they are stored as checkpoints."""
        self.save_checkpoint(run_id, f"request {request_id}", arrays)

    def load_prediction_request(self, run_id: str, request_id: str) -> Arrays:
        return self.load_checkpoint(run_id, f"request {request_id}")

    def save_requested_outputs(self, run_id: str, request_id: str, outputs: Floats) -> None:
        self.save_checkpoint(run_id, f"outputs {request_id}", {"outputs": outputs})

    def load_requested_outputs(self, run_id: str, request_id: str) -> Floats:
        return self.load_checkpoint(run_id, f"outputs {request_id}")["outputs"]

    def save_checkpoint(self, run_id: str, name: str, arrays: Arrays) -> None:
        self._save_arrays(_build_checkpoint_stem(run_id, name), arrays)

    def load_checkpoint(self, run_id: str, name: str) -> Arrays:
        return self._load_arrays(_build_checkpoint_stem(run_id, name))

    def delete_checkpoint(self, run_id: str, name: str) -> None:
        self._delete_files(f"{_build_checkpoint_stem(run_id, name)}.safetensors")

    def delete_checkpoints(self, run_id: str) -> None:
        # Checkpoints are temporary, so a denied deletion does not fail the request.
        with suppress(AccessDenied):
            self._delete_files(f"runs/{run_id}/checkpoints")

    def save_export(self, run_id: str, key: str, content: bytes) -> None:
        self._write_file(f"runs/{run_id}/exports/{key}.safetensors", content)

    def load_export(self, run_id: str, key: str) -> bytes:
        return self.blobs.read(f"runs/{run_id}/exports/{key}.safetensors")

    def save_artifacts(self, run_id: str, artifacts: Artifacts) -> None:
        for name, content in artifacts.render_files().items():
            self._write_file(f"runs/{run_id}/exhibits/{name}", content)

    def load_artifact(self, run_id: str, name: str) -> bytes:
        return render_content(
            name, self.blobs.read(f"runs/{run_id}/exhibits/{get_stored_name(name)}")
        )

    def load_plot(self, run_id: str, stem: str) -> Plot:
        plot_json = self.blobs.read(f"runs/{run_id}/exhibits/{get_stored_name(f'{stem}.png')}")
        return Plot.model_validate_json(plot_json)

    def delete_run(self, run_id: str) -> None:
        self._delete_files(f"runs/{run_id}")

    def _save_frame(self, stem: str, frame: pd.DataFrame) -> None:
        self._write_file(f"{stem}.parquet", frame.to_parquet(compression="lz4"))

    def _load_frame(self, stem: str) -> pd.DataFrame:
        return pd.read_parquet(pa.BufferReader(self.blobs.read(f"{stem}.parquet")))

    def _save_row_fields(
        self, stem: str, rows: UnsealedRows | SealedRows, **overrides: Any
    ) -> None:
        """Safetensors holds numbers only, so text columns go into the JSON."""
        values = rows.values
        texts = [(column, values[:, column].tolist()) for column in find_text_columns(values)]
        self._save_fields(stem, rows, {"values": extract_numbers(values)}, texts=texts, **overrides)

    def _load_row_fields(self, stem: str) -> dict[str, Any]:
        row_fields = self._load_fields(stem)
        texts = dict(row_fields.pop("texts", []))
        return row_fields | {"values": insert_texts(row_fields["values"], texts)}

    def _save_fields(
        self, stem: str, instance: Any, arrays: Mapping[str, StoredArray], **overrides: Any
    ) -> None:
        """Save a dataclass's array fields, with its other fields as JSON in the array `about`."""
        values = {
            field.name: getattr(instance, field.name) for field in fields(instance)
        } | overrides
        arrays = {
            name: value for name, value in values.items() if isinstance(value, np.ndarray)
        } | dict(arrays)
        json_array = encode_json_array(
            {name: value for name, value in values.items() if name not in arrays}
        )
        self._save_arrays(stem, {**arrays, "about": json_array})

    def _load_fields(self, stem: str) -> dict[str, Any]:
        arrays = self._load_arrays(stem)
        return {**decode_json_array(arrays.pop("about")), **arrays}

    def _save_arrays(self, stem: str, arrays: Mapping[str, StoredArray]) -> None:
        self._write_file(f"{stem}.safetensors", *encode_arrays(arrays))

    def _load_arrays(self, stem: str) -> Arrays:
        return decode_arrays(self.blobs.map(f"{stem}.safetensors"))

    def _check_dataset_directory(self, directory: str) -> None:
        """Raise Conflict if `directory` holds only foreign files at paths that Heldout uses.

        A built-in dataset's directory has a common name, which the user may also have used.
        """
        if not layout.list_owned_files(self.blobs, directory):
            paths = filter(layout.matches_layout, self.blobs.list_files(directory))
            if path := next(paths, None):
                raise Conflict(
                    f"The file store has a file {path} that Heldout did not write. "
                    f"Move it out of {directory}."
                )

    def _write_file(self, path: str, *parts: Buffer) -> None:
        if not layout.matches_layout(path):
            raise ValueError(
                f"path={path!r} is not in the layout, so backups would omit it. "
                "Add its pattern to store/layout.py."
            )
        self.blobs.write(path, *parts)

    def _delete_files(self, prefix: str) -> None:
        """Delete the files of a deleted record. The workers' cleanup retries a failed deletion."""
        try:
            layout.delete_owned_files(self.blobs, prefix)
        except Outage as error:
            logger.warning("Could not delete %s. %s", prefix, format_with_cause(error))
            if isinstance(error, AccessDenied):
                raise AccessDenied(
                    "The record is deleted, but the file store denied deleting its files. Grant "
                    "that permission for HELDOUT_ARTIFACTS_URL, and a worker will delete them."
                ) from error


def _encode_frame(frame: pd.DataFrame) -> NDArray[np.uint8] | None:
    return None if frame.empty else np.frombuffer(frame.to_parquet(compression="zstd"), np.uint8)


def _decode_frame(content: NDArray[np.uint8] | None) -> pd.DataFrame:
    return pd.DataFrame() if content is None else pd.read_parquet(pa.BufferReader(content.data))


def _build_checkpoint_stem(run_id: str, name: str) -> str:
    return f"runs/{run_id}/checkpoints/{hashlib.sha256(name.encode()).hexdigest()[:32]}"
