"""The stored state of a run, from which its digest is built."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import Fit, FitResult, split_model_id
from heldout_core.formatting import format_setting
from heldout_core.models.trivial.spec import TrivialSpec
from heldout_core.report.formatting import join_phrases
from heldout_core.schema import Row
from heldout_core.studies.context import StudyContext
from heldout_core.studies.diagnosis.schema import DiagnosisSummary
from heldout_core.studies.model_selection import BASELINE, choose_finalists
from heldout_core.studies.results import StudyResult

FAMILY_NOUNS = {"boosted_trees": "boosted trees", "mlp": "networks", "linear": "linear models"}
# The standard set's names say no more than a model's label.
STANDARD_NAMES = "mlp", "trees", "log_linear", "log_trees"


@dataclass(frozen=True)
class ReportInputs:
    state: str
    error: str | None
    spec: Row
    context: StudyContext
    preparation: Row
    dataset_name: str
    machines: list[Row]
    baseline: Row | None
    """The trivial model's scores, once a worker has computed them."""
    models: Mapping[str, tuple[Fit, FitResult]]
    studies: Mapping[str, StudyResult]
    """The results of the finished studies, by name."""
    skip_messages: Mapping[str, str]
    """Why each skipped study has no result, by name."""
    artifacts: list[str]
    evaluation: Row | None
    earlier_looks: list[Row]
    prior_look_count: int
    """Before the evaluation: the looks of other runs that scored any of its test rows."""

    @cached_property
    def leader_ids(self) -> list[str]:
        """The ids of the default finalists of a test evaluation, with the champion first."""
        try:
            return choose_finalists(self.models, self.context.metric, None)
        except InvalidInput:
            return []

    @property
    def metrics(self) -> list[str]:
        """The two metrics to report. In regression, the error is in the target's units."""
        return ["mae", "r2"] if self.context.metric == "mae" else self.context.shown_metrics

    @property
    def successful_evaluation(self) -> Row | None:
        has_succeeded = self.evaluation and self.evaluation["state"] == "succeeded"
        return self.evaluation if has_succeeded and not self.has_hidden_scores else None

    @property
    def has_hidden_scores(self) -> bool:
        """Whether the evaluation has succeeded, and a share hides its scores from the reader."""
        evaluation = self.evaluation or {}
        return bool(evaluation.get("scores_hidden") and evaluation["state"] == "succeeded")

    def is_from_other_run(self, model_id: str) -> bool:
        """Whether it is a finalist that another run has fitted."""
        return model_id in self.models and split_model_id(model_id)[0] != self.context.run_id

    def get_label(self, model_id: str) -> str:
        label = self._describe_model(model_id)
        if self.is_from_other_run(model_id):
            return f"{label} from run {split_model_id(model_id)[0]}"
        return label

    def _describe_model(self, model_id: str) -> str:
        if model_id == BASELINE:
            return f"baseline: {TrivialSpec.for_task(self.context.class_count).get_label()}"
        if model_id not in self.models:
            return model_id
        fit, result = self.models[model_id]
        if estimators := result.metrics.get("estimators"):
            families = dict.fromkeys(
                FAMILY_NOUNS.get(estimator["family"]) for estimator in estimators
            )
            nouns = join_phrases([noun for noun in families if noun])
            return f"the ensemble of {nouns}" if nouns else "the ensemble"
        return self._given_labels.get(model_id) or fit.model.get_label()

    @cached_property
    def _given_labels(self) -> dict[str, str]:
        """By model id: the name that the user gave a model, or its label with its swept values."""
        labels: dict[str, str] = {}
        for study in self.spec["studies"]:
            if not (result := self.studies.get(study["name"])):
                continue
            refit = getattr(result.summary, "refit", None)
            for result_row in filter(None, [*result.rows, *(result.fits or ()), refit]):
                row = result_row.model_dump()
                if (model_id := row.get("model_id", "")) not in self.models:
                    continue
                label = self.models[model_id][0].model.get_label()
                if study["kind"] == "compare":
                    labels[model_id] = f"'{row['name']}' ({label})"
                elif study["kind"] == "train" and study["name"] not in (*STANDARD_NAMES, "train"):
                    labels.setdefault(model_id, f"'{study['name']}' ({label})")
                elif study["kind"] == "sweep":
                    settings = self._list_unlabelled_settings(model_id, study["grid"], result)
                    labels.setdefault(model_id, ", ".join([label, *settings]))
        return labels

    def _list_unlabelled_settings(self, model_id: str, grid: Row, result: StudyResult) -> list[str]:
        """List the swept settings in which models with this model's label differ."""
        model = self.models[model_id][0].model
        rows = [row.model_dump() for row in result.rows]
        label_by_id = {
            row["model_id"]: self.models[row["model_id"]][0].model.get_label()
            for row in rows
            if row["model_id"] in self.models
        }
        namesakes = [row for row in rows if label_by_id.get(row["model_id"]) == model.get_label()]
        return [
            f"{name}={format_setting(model.get_settings().get(name))}"
            for name in grid
            if len({row.get(name) for row in namesakes}) > 1
        ]

    def get_column_name(self, name: str) -> str:
        return str(self.spec["display_names"]["columns"].get(name, name))

    @property
    def target_name(self) -> str:
        return self.get_column_name(self.preparation["target"])

    @property
    def positive_name(self) -> str | None:
        positive: str | None = self.preparation["positive"]
        return positive and self.spec["display_names"]["classes"].get(positive, positive)

    @property
    def diagnoses(self) -> dict[str, DiagnosisSummary]:
        return {
            name: result.summary
            for name, result in self.studies.items()
            if isinstance(result.summary, DiagnosisSummary)
        }

    def find_diagnosis(self, model_id: str) -> DiagnosisSummary | None:
        """Return the diagnosis of this model, or else of its settings on as many rows."""

        def get_settings(key: str | None) -> object:
            if key is None or key not in self.models or self.is_from_other_run(key):
                return key
            fit, _ = self.models[key]
            return fit.model, fit.sampling.size

        summaries = sorted(
            self.diagnoses.values(), key=lambda summary: summary.model_id != model_id
        )
        settings = get_settings(model_id)
        return next(
            (summary for summary in summaries if get_settings(summary.model_id) == settings), None
        )
