"""The client's inputs: specs in JSON or YAML, and data as files, directories or DataFrames."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from heldout.connection import Json
from heldout.directories import has_images, open_directory_zip
from heldout.errors import ServiceError
from heldout.frames import convert_for_parquet, move_index_to_columns, rename_duplicate_columns

if TYPE_CHECKING:
    import pandas as pd

type Table = str | os.PathLike[str] | pd.DataFrame
SPEC_SUFFIXES = (".json", ".yaml", ".yml")


class ReadOptions(TypedDict, total=False):
    """How to read a file, overriding what the service detects."""

    delimiter: str
    header: bool | int
    sheet: str
    member: str
    encoding: str
    decimal: Literal[".", ","]
    date_order: Literal["dmy", "mdy", "ymd"]
    missing: Sequence[str]
    types: Mapping[str, str]


class UploadOptions(ReadOptions, total=False):
    parent: str
    max_looks: int
    reuse: bool
    keep_file: bool


def load_spec(source: Table | Mapping[str, Any]) -> Json:
    """A spec whose `dataset` is an id or a built-in name, or else a Path or DataFrame to upload."""
    if isinstance(source, Mapping):
        return dict(source)
    if not isinstance(source, str | os.PathLike):
        return {"dataset": source}
    path = Path(source)
    # A directory in the working directory may have the name of a built-in data set.
    if path.is_dir() and (is_upload(source) or has_images(path)):
        return {"name": _get_file_name(path), "dataset": path}
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise ServiceError(f"There is no file '{path}'.")
        return {"dataset": str(path)}
    if path.suffix.lower() not in SPEC_SUFFIXES:
        return {"name": _get_file_name(path), "dataset": path}
    spec = _parse_spec_file(path)
    for parent, field in (spec, "dataset"), (spec.get("split"), "test_dataset"):
        if isinstance(parent, dict):
            dataset_path = path.parent / str(parent.get(field))
            if dataset_path.is_file() or has_images(dataset_path):
                parent[field] = dataset_path
    return ({"name": _get_file_name(path)} if isinstance(spec.get("dataset"), Path) else {}) | spec


def is_upload(dataset: Any) -> bool:
    """Whether this is a table, and not the name or id of one. Ids have no dots or slashes."""
    if isinstance(dataset, str):
        return bool({".", "/", os.sep} & {*dataset})
    return isinstance(dataset, os.PathLike) or hasattr(dataset, "to_parquet")


@contextmanager
def open_multipart_form(table: Table, options: Mapping[str, Any]) -> Iterator[Json]:
    """The arguments of a multipart request. A file is streamed."""
    fields = {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in options.items()
        if value is not None
    }
    if not isinstance(table, str | os.PathLike):
        yield {"data": fields, "files": {"file": ("DataFrame", _serialize_frame(table))}}
    elif not (path := Path(table)).exists():
        raise ServiceError(f"There is no file '{path}'.")
    elif path.is_dir():
        with open_directory_zip(path) as file:
            yield {"data": fields, "files": {"file": (_get_file_name(path), file)}}
    else:
        with path.open("rb") as file:
            # A pipe has no known length.
            content = file if file.seekable() else file.read()
            yield {"data": fields, "files": {"file": (_get_file_name(path), content)}}


def _get_file_name(path: Path) -> str:
    # The name of `.` is empty.
    return (path.name or path.resolve().name).encode(errors="replace").decode()[:200]


def _serialize_frame(frame: pd.DataFrame) -> bytes:
    """As Parquet, which preserves the dtypes."""
    frame = rename_duplicate_columns(move_index_to_columns(frame).rename(columns=str))
    return convert_for_parquet(frame).to_parquet(index=False)


def _parse_spec_file(path: Path) -> Json:
    is_json = path.suffix.lower() == ".json"
    try:
        spec = (json.loads if is_json else _parse_yaml)(path.read_bytes())
    except ValueError as error:
        raise ServiceError(
            f"'{path}' is not valid {'JSON' if is_json else 'YAML'}: {error}"
        ) from None
    if not isinstance(spec, dict):
        raise ServiceError(f'\'{path}\' must contain one spec, such as {{"dataset": "iris"}}.')
    return spec


def _parse_yaml(content: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """As in YAML 1.2, `no` and `2024-01-31` are text: they may be labels or column names."""

    def construct_boolean(_loader: Loader, node: yaml.Node) -> Any:
        return {"true": True, "false": False}.get(node.value.lower(), node.value)

    Loader.add_constructor("tag:yaml.org,2002:bool", construct_boolean)
    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    try:
        return yaml.load(content, Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
