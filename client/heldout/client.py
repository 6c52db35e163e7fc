"""The HTTP client of a Heldout service."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack

from heldout import launcher
from heldout.connection import Connection, Json, build_path
from heldout.errors import ServiceError, raise_warnings
from heldout.external.registry import EstimatorRegistry
from heldout.frames import make_frame
from heldout.run import Run
from heldout.served_model import ServedModel, list_model_ids
from heldout.shares import ShareCalls
from heldout.sources import (
    ReadOptions,
    Table,
    UploadOptions,
    is_upload,
    load_spec,
    open_multipart_form,
)

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_URL = "http://127.0.0.1:8000"


class Client(ShareCalls):
    """A connection to a service.

    `url` defaults to HELDOUT_URL, or else to the `heldout serve` that runs on this machine. `token`
    defaults to HELDOUT_TOKEN. A service that has no tokens needs none.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        token = token or os.environ.get("HELDOUT_TOKEN")
        self.connection = Connection(url or launcher.find_service_url() or DEFAULT_URL, token)
        self.url, self._registry = self.connection.url, EstimatorRegistry()

    @classmethod
    @contextmanager
    def local(
        cls,
        workers: int | None = None,
        home: str | os.PathLike[str] | None = None,
        token: str | None = None,
    ) -> Iterator[Self]:
        """Start a private service for a `with` block. It stores runs in `home` or HELDOUT_HOME."""
        arguments = ["--workers", str(workers)] if workers else []
        environment = {"HELDOUT_HOME": os.fspath(home)} if home else {}
        with (
            launcher.start_local_service(*arguments, environment=environment) as url,
            cls(url, token) as client,
        ):
            yield client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()

    def run(
        self,
        source: Table | Mapping[str, Any],
        target: str | None = None,
        *,
        upload: UploadOptions | None = None,
        wait: bool = True,
        progress: bool | None = None,
        n_jobs: int = -1,
        **fields: Any,
    ) -> Run:
        """Run studies on a DataFrame, a data file, a data set's id or name, or a spec or its file.

        `fields` are spec fields, and override those of `source`. The test rows stay sealed.
        A `model` can be your own estimator, which `n_jobs` processes fit on this machine.
        """
        spec = load_spec(source) | fields | ({} if target is None else {"target": str(target)})
        spec = self._prepare_estimators(spec, n_jobs)
        options: Any = upload or {}
        if is_upload(spec.get("dataset")):
            spec["dataset"] = self.upload(spec["dataset"], **options)["id"]
        elif options:
            raise ServiceError(
                f"Upload options need a file or a DataFrame, got dataset={spec.get('dataset')!r}. "
                "Remove the upload options."
            )
        if isinstance(split := spec.get("split"), dict) and is_upload(split.get("test_dataset")):
            read_options = {
                name: value
                for name, value in options.items()
                if name not in ("parent", "max_looks")
            }
            test_dataset = self.upload(split["test_dataset"], **read_options)["id"]
            spec["split"] = split | {"test_dataset": test_dataset}
        run = Run(self.connection, self.submit(spec)["id"], self._registry, n_jobs)
        return run.wait(progress) if wait else run

    def get_run(self, run_id: str) -> Run:
        return Run(self.connection, run_id, self._registry)

    def get_model(self, model_id: str) -> ServedModel:
        return ServedModel(self.connection, model_id)

    def runs(
        self,
        name: str | None = None,
        state: str | None = None,
        dataset: str | None = None,
        target: str | None = None,
        limit: int | None = None,
    ) -> pd.DataFrame:
        """List runs, the newest first. `name` is a part of the name, file name or target."""
        filters = {"name": name, "state": state, "dataset": dataset, "target": target}
        return make_frame(
            [_flatten_run(run) for run in self.connection.fetch_items("/v1/runs", limit, **filters)]
        )

    def compare(self, *runs: Run | str) -> pd.DataFrame:
        """Each run's best model. Warns if the scores are not comparable, as on different rows."""
        comparison = self.comparison(*runs)
        raise_warnings(comparison["notes"])
        table = make_frame(comparison["rows"])
        table.attrs["same_validation_rows"] = comparison["same_validation_rows"]
        return table

    def compare_models(self, *models: ServedModel | Run | str) -> pd.DataFrame:
        """The paired differences between models of any runs on one split, with 95% intervals.

        A run stands for its best model.
        """
        comparison = self.model_comparison(*models)
        raise_warnings(comparison["notes"])
        table = make_frame(comparison["differences"])
        table.attrs["row_count"] = comparison["row_count"]
        return table

    def datasets(self) -> pd.DataFrame:
        columns = [
            "id",
            "owner",
            "name",
            "kind",
            "rows",
            "fingerprint",
            "parent",
            "created_at",
            "stored_bytes",
        ]
        datasets = self.connection.fetch_items("/v1/datasets")
        return make_frame([{name: dataset[name] for name in columns} for dataset in datasets])

    # The remaining methods return the service's responses unchanged.

    def health(self) -> Json:
        return self.connection.request_json("GET", "/health")

    def upload(self, table: Table, **options: Unpack[UploadOptions]) -> Json:
        """Upload a file or a DataFrame. Use the response's `id` as a spec's `dataset`."""
        with open_multipart_form(table, options) as request:
            return self.connection.create("/v1/datasets", **request)

    def preview(self, dataset_id: str) -> Json:
        """The first rows as they were parsed, without those that a run has sealed."""
        return self.connection.request_json("GET", f"{build_path('datasets', dataset_id)}/preview")

    def reread(self, dataset_id: str, **options: Unpack[ReadOptions]) -> Json:
        """Read an upload that had `keep_file=True` with other options, as a new data set."""
        return self.connection.create(f"{build_path('datasets', dataset_id)}/rereads", json=options)

    def ledger(self, dataset_id: str, user: str | None = None) -> Json:
        """The test evaluations that this table has had. Administrators can name a `user`."""
        return self._request_ledger("GET", dataset_id, user)

    def cap_looks(self, dataset_id: str, max_looks: int | None, user: str | None = None) -> Json:
        return self._request_ledger("PATCH", dataset_id, user, json={"max_looks": max_looks})

    def delete_dataset(self, dataset_id: str) -> None:
        self.connection.request("DELETE", build_path("datasets", dataset_id))

    def submit(self, spec: Json) -> Json:
        return self.connection.create("/v1/runs", json=spec)

    def wait(self, run_id: str) -> Json:
        """Wait until the run has succeeded, and return its status."""
        return self.get_run(run_id).wait(progress=False).status()

    def results(self, run_id: str) -> Json:
        return self.get_run(run_id).results()

    def comparison(self, *runs: Run | str) -> Json:
        run_ids = [run.id if isinstance(run, Run) else run for run in runs]
        return self.connection.request_json("GET", "/v1/comparison", params={"run_id": run_ids})

    def model_comparison(self, *models: ServedModel | Run | str) -> Json:
        model_ids = list_model_ids(
            model.best_model() if isinstance(model, Run) else model for model in models
        )
        params = {"model_id": model_ids}
        return self.connection.request_json("GET", "/v1/model-comparison", params=params)

    def _prepare_estimators(self, spec: Json, n_jobs: int) -> Json:
        """Return `spec` with a description of each estimator, and of the dtypes that they get."""
        spec = self._registry.convert_spec(spec)
        if not (estimators := self._registry.list_estimators(spec)):
            return spec
        from heldout.external.dtypes import describe_columns
        from heldout.external.executors import JobExecutor

        JobExecutor(n_jobs).warm_up(estimators)
        if hasattr(spec.get("dataset"), "dtypes"):
            return spec | describe_columns(spec["dataset"])
        return spec

    def _request_ledger(
        self, method: str, dataset_id: str, user: str | None, **options: Any
    ) -> Json:
        path, query = f"{build_path('datasets', dataset_id)}/ledger", {"user": user} if user else {}
        return self.connection.request_json(method, path, params=query, **options)


def _flatten_run(run: Json) -> Json:
    """A run as one flat row."""
    return {
        **{name: run[name] for name in ("id", "state", "name", "dataset_name")},
        **{name: run["spec"][name] for name in ("dataset", "target")},
        "owner": run["owner"] or None,
        "created_at": run["created_at"],
    }
