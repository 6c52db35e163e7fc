"""A run on a service, and its test evaluation."""

import html
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import httpx

from heldout.connection import Connection, Event, Json, build_path, parse_warnings
from heldout.errors import RunFailed, ServiceError, raise_warnings
from heldout.external.registry import EstimatorRegistry, list_external_models
from heldout.frames import make_frame, read_parquet
from heldout.output_directory import REPORT_FILE, save_files
from heldout.progress import follow_events
from heldout.served_model import Format, ServedModel, list_model_ids
from heldout.sources import ReadOptions, Table, open_multipart_form

if TYPE_CHECKING:
    import pandas as pd

    from heldout.external.fitter import ExternalFitter
    from heldout.external.jobs import FittedEstimator

ACTIVE_STATES = ("queued", "running")
MISSING_ESTIMATORS = (
    "Run {id} relies on another process to fit {names}. If that process has ended, continue the "
    "run with `resume(model=...)` or `heldout resume {id} --model MODULE:NAME`."
)


@dataclass(frozen=True)
class Evaluation:
    answer: Json
    """The service's JSON response."""
    champion: ServedModel

    def table(self, name: str = "rows") -> pd.DataFrame:
        """The finalists' `rows`, or `differences`, `thresholds`, `per_class` or `curves`."""
        if self.answer.get("scores_hidden"):
            raise ServiceError(
                "The test scores are hidden until the share's administrator releases them. "
                "`run.evaluation()` reads them then."
            )
        return make_frame(self.answer[name])

    def __repr__(self) -> str:
        return f"<Evaluation {self.answer['state']}, with the champion {self.champion.id}>"


class Run:
    """A handle to a run: each call sends a request. A notebook displays it as its report."""

    def __init__(
        self,
        connection: Connection,
        run_id: str,
        registry: EstimatorRegistry | None = None,
        n_jobs: int = -1,
    ) -> None:
        self.id = run_id
        self._connection = connection
        self._path = build_path("runs", run_id)
        self.report_url = f"{connection.url}{self._path}/report"
        self._last_event_id = 0
        self._registry = registry or EstimatorRegistry()
        self._n_jobs = n_jobs
        self._fitted_estimators: dict[str, FittedEstimator] = {}

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def _repr_html_(self) -> str:
        try:
            report = html.escape(self.report())
        except ServiceError as error:
            return f"<p>Run {html.escape(self.id)}: {html.escape(str(error))}</p>"
        # An iframe isolates the report's styles from the notebook's.
        style = "width: 100%; height: 42rem; border: 1px solid #d9dfe6"
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{report}"></iframe>'

    def status(self) -> Json:
        return self._connection.request_json("GET", self._path)

    @property
    def state(self) -> str:
        return str(self.status()["state"])

    def events(self, after: int = 0) -> Iterator[Event]:
        """Yield progress, epoch and study events until no work is left."""
        for event in self._connection.stream_events(f"{self._path}/events", after):
            self._last_event_id = event.id
            yield event

    def wait(self, progress: bool | None = None) -> Self:
        """Wait for the run, and raise RunFailed unless it succeeds.

        Your own estimators are fitted meanwhile. An interrupt does not cancel the run.
        """
        while (status := self.status())["state"] in ACTIVE_STATES:
            if names := self._registry.list_missing_names(status["spec"]):
                raise_warnings([MISSING_ESTIMATORS.format(id=self.id, names=", ".join(names))])
            if list_external_models(status["spec"]) and not names:
                self._create_fitter().fit_run(status["spec"], progress)
            else:
                follow_events(self.events(self._last_event_id), progress)
        if status["state"] != "succeeded":
            raise RunFailed(status["error"] or f"Run {self.id} was {status['state']}.")
        return self

    def cancel(self) -> Self:
        self._connection.request("POST", f"{self._path}/cancel")
        return self

    def resume(self, model: Any = None, *, n_jobs: int | None = None) -> Self:
        """Queue the rest of the run. `wait` then fits `model`, its estimator or a list of them."""
        for estimator in model if isinstance(model, list | tuple) else [model]:
            if estimator is not None:
                self._registry.add(estimator)
        if (status := self.status())["state"] != "succeeded":
            self._registry.check_available(status["spec"])
        self._n_jobs = n_jobs or self._n_jobs
        self._connection.request("POST", f"{self._path}/resume")
        return self

    def rename(self, name: str | None) -> Self:
        self._connection.request("PATCH", self._path, json={"name": name})
        return self

    def delete(self) -> None:
        self._connection.request("DELETE", self._path)

    def results(self) -> Json:
        """Findings, and the rows and summaries of the studies that are done."""
        return self._connection.request_json("GET", f"{self._path}/results")

    def digest(self) -> Json:
        return self._connection.request_json("GET", f"{self._path}/digest")

    def verdict(self) -> str:
        return "\n".join(statement["text"] for statement in self.digest()["verdict"])

    def findings(self) -> pd.DataFrame:
        return make_frame(self.results()["findings"])

    def table(self, study: str | None = None) -> pd.DataFrame:
        """One study's rows, or those of all finished studies under a column `study`."""
        if study is not None:
            return make_frame(self._fetch_study(study)["rows"])
        studies = self.results()["studies"].items()
        return make_frame(
            [{"study": name} | row for name, result in studies for row in result["rows"]]
        )

    def summary(self, study: str) -> Json:
        return dict(self._fetch_study(study)["summary"])

    def best_model(self, family: str | None = None) -> ServedModel:
        """Return the model with the best validation score, overall or within `family`."""
        for leader in self.digest()["leaders"]:
            if family in (None, leader["family"]):
                return ServedModel(self._connection, leader["model_id"])
        raise ServiceError(
            f"Run {self.id} has no {family or 'such'} model with a validation score."
        )

    def training_rows(self) -> pd.DataFrame:
        """The features, any weights and the target of the training rows, for your own model."""
        return self._fetch_frame("training")

    def unlabelled_rows(self) -> pd.DataFrame:
        """The features of the validation and test rows, shuffled, and indexed by `row_key`."""
        return self._fetch_frame("unlabelled").set_index("row_key")

    def upload_predictions(
        self, table: Table, name: str | None = None, **options: Unpack[ReadOptions]
    ) -> ServedModel:
        """Add a model from its predictions for the unlabelled rows. This spends no look.

        `table` has `row_key`, and a column of probabilities for each class or else `prediction`.
        """
        model = self.send_predictions(table, name, **options)
        raise_warnings(model["warnings"])
        return ServedModel(self._connection, model["id"])

    def fetch_rows(self, part: str, format: Format) -> httpx.Response:
        """The response with the `training` or `unlabelled` rows. Its `content` is a file."""
        path = f"{self._path}/{part}-rows"
        return self._connection.request("GET", path, params={"format": format})

    def send_predictions(
        self, table: Table, name: str | None = None, **options: Unpack[ReadOptions]
    ) -> Json:
        """The service's JSON for `upload_predictions`."""
        with open_multipart_form(table, {"name": name, **options}) as request:
            return self._connection.request_json("POST", f"{self._path}/models", **request)

    def evaluate(
        self,
        models: Sequence[ServedModel | str] | None = None,
        *,
        threshold: float | Mapping[str, Any] | None = None,
        refit: bool = False,
        estimators: Sequence[Any] = (),
    ) -> Evaluation:
        """Spend the run's one test evaluation. `threshold` is a number or a spec's rule.

        `models` can include those of your other runs on the same split.
        To `refit` your own estimators in another process than the run's, pass them in `estimators`.
        """
        for estimator in estimators:
            self._registry.add(estimator)
        if refit and list_external_models(spec := self.status()["spec"]):
            self._create_fitter().refit_finalists(spec, list_model_ids(models or ()) or None)
        rule = {"value": threshold} if isinstance(threshold, int | float) else threshold
        request = {
            "models": None if models is None else list_model_ids(models),
            "threshold": rule,
            "refit": refit,
        }
        self._connection.create(f"{self._path}/test-evaluation", json=request)
        return self.evaluation()

    def evaluation(self, wait: bool = True) -> Evaluation:
        """Read the test evaluation. This spends nothing, and raises while the rows are sealed."""
        path = f"{self._path}/test-evaluation"
        response = self._connection.request_json("GET", path)
        while wait and response["state"] in ACTIVE_STATES:
            follow_events(self.events(self._last_event_id), show_bar=False)
            response = self._connection.request_json("GET", path)
        if response["state"] == "failed":
            raise RunFailed(response["error"])
        return Evaluation(response, ServedModel(self._connection, response["champion"]))

    def predict(
        self, table: Table, *, coverage: float | None = None, **options: Unpack[ReadOptions]
    ) -> pd.DataFrame:
        """Predict with the champion. This spends nothing, and raises until the run is tested."""
        return self.evaluation().champion.predict(table, coverage=coverage, **options)

    def score(self, table: Table, **options: Unpack[ReadOptions]) -> pd.DataFrame:
        """Score the champion on later labelled rows. This raises until the run is tested."""
        return self.evaluation().champion.score(table, **options)

    def get_estimator(self, model_id: str | None = None) -> Any:
        """Return your estimator as this handle has fitted it, by default the leading one."""
        leader_ids = [leader["model_id"] for leader in self.digest()["leaders"]]
        for key in [model_id] if model_id else leader_ids:
            if key in self._fitted_estimators:
                return self._fitted_estimators[key].estimator
        raise ServiceError(
            f"This handle of run {self.id} has no fitted estimator for model_id={model_id!r}. It "
            "keeps those that it has fitted as given on all training rows, and their refits."
        )

    def report(self) -> str:
        """The report as self-contained HTML."""
        path = f"{self._path}/report"
        return self._connection.request("GET", path, params={"download": True}).text

    def save(
        self, folder: str | os.PathLike[str], suffixes: Sequence[str] = (".csv", ".svg")
    ) -> Path:
        """Save the report, and tables and plots of these types. Returns the report's path.

        Only files that Heldout saved are overwritten. Any other conflict raises ServiceError.
        """
        contents = {REPORT_FILE: self.report().encode()}
        for artifact in self._connection.request("GET", f"{self._path}/artifacts").json():
            if (path := Path(artifact["name"])).suffix in suffixes:
                contents[path.name] = self._connection.request("GET", artifact["url"]).content
        save_files(Path(folder), contents)
        return Path(folder, REPORT_FILE)

    def _fetch_frame(self, part: str) -> pd.DataFrame:
        response = self.fetch_rows(part, "parquet")
        raise_warnings(parse_warnings(response))
        return read_parquet(response.content)

    def _create_fitter(self) -> ExternalFitter:
        from heldout.external.fitter import ExternalFitter

        return ExternalFitter(
            self._connection, self.id, self._registry, self._n_jobs, self._fitted_estimators
        )

    def _fetch_study(self, name: str) -> Json:
        studies = self.results()["studies"]
        if name not in studies:
            finished_names = ", ".join(studies) or "none yet"
            raise ServiceError(
                f"Run {self.id} has no finished study '{name}'. Finished: {finished_names}."
            )
        return dict(studies[name])
