"""One job: fitting an estimator, and predicting the rows that the service asks for."""

import random
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn import config_context

from heldout.connection import Json
from heldout.external import conventions
from heldout.external.feature_table import FeatureTable
from heldout_core.arrays import Arrays, Floats, Ints, strip_prefix
from heldout_core.errors import InvalidInput
from heldout_core.models.external.messages import check_outputs


@dataclass(frozen=True)
class FittedEstimator:
    estimator: Any
    class_count: int  # 0 in a regression
    labels: NDArray[Any]
    """The values that stood for classes in its training labels, sorted."""
    class_indices: Ints
    """The run's index of each of those classes."""

    @classmethod
    def fit(cls, estimator: Any, frame: pd.DataFrame, arrays: Arrays, classes: list[Any]) -> Self:
        targets, libraries = arrays["labels"], conventions.list_libraries(estimator)
        labels = np.array(
            classes, dtype=object if classes and isinstance(classes[0], str) else None
        )
        class_indices = np.argsort(labels)
        # skorch has an output for every class, whether or not these rows have it.
        if classes and "skorch" not in libraries:
            class_indices = class_indices[np.isin(class_indices, targets)]
        labels = labels[class_indices]
        if libraries & {"skorch", "xgboost"}:
            # They accept only consecutive integers.
            labels = np.arange(len(labels))
        if classes:
            positions = np.zeros(len(classes), dtype=np.intp)
            positions[class_indices] = np.arange(len(class_indices))
            targets = labels[positions[targets]]
        if conventions.requires_float32_labels(estimator, bool(classes)):
            targets = targets.astype(np.float32)
        keywords = {}
        if "weights" in arrays and (name := conventions.find_weight_parameter(estimator)):
            keywords[name] = arrays["weights"]
        estimator.fit(frame, targets, **keywords)
        return cls(estimator, len(classes), labels, class_indices)

    def predict(self, frame: pd.DataFrame) -> Floats:
        """Return probabilities (rows, the run's classes), or values (rows,)."""
        if not self.class_count:
            return np.asarray(self.estimator.predict(frame), dtype=float).reshape(-1)
        if hasattr(self.estimator, "predict_proba"):
            probabilities = np.asarray(self.estimator.predict_proba(frame), dtype=float)
        else:
            probabilities = self._convert_decisions(frame)
        if probabilities.shape != (len(frame), len(self.labels)):
            raise ValueError(
                f"predict_proba must return a column for each of {len(self.labels)} classes and "
                f"{len(frame):,} rows, got shape {probabilities.shape}."
            )
        outputs = np.zeros((len(frame), self.class_count))
        outputs[:, self.class_indices[self._get_column_positions()]] = probabilities
        return outputs

    def _get_column_positions(self) -> Ints:
        """Return the index into `labels` of each column of probabilities."""
        classes = getattr(self.estimator, "classes_", None)
        if classes is None or len(classes) != len(self.labels):
            return np.arange(len(self.labels))
        return self._find_labels(classes)

    def _find_labels(self, values: Any) -> Ints:
        """CatBoost returns boolean labels as text."""
        labels = self.labels.tolist()
        positions = {
            key: index for index, label in enumerate(labels) for key in (str(label), label)
        }
        values = np.asarray(values).reshape(-1).tolist()
        if unknown_values := set(values) - positions.keys():
            raise ValueError(f"The estimator predicts {unknown_values.pop()!r}, which is no class.")
        return np.array([positions[value] for value in values], dtype=np.intp)

    def _convert_decisions(self, frame: pd.DataFrame) -> Floats:
        """Make probabilities whose maximum is at `predict`, and that rank as the scores do."""
        positions = self._find_labels(self.estimator.predict(frame))
        predicted, rows = np.argsort(self._get_column_positions())[positions], np.arange(len(frame))
        one_hot: Floats = np.eye(len(self.labels))[predicted]
        if not hasattr(self.estimator, "decision_function"):
            return one_hot
        scores = np.array(self.estimator.decision_function(frame), dtype=float)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros(len(scores)), scores])
        if scores.shape != one_hot.shape:
            return one_hot
        # A vote, as in a multiclass SVC, can choose a class that lacks the highest score.
        outvoted = rows[scores.argmax(axis=1) != predicted]
        scores[outvoted, predicted[outvoted]] = scores[outvoted].max(axis=1) + 1e-6
        return np.asarray(softmax(scores, axis=1))


@dataclass(frozen=True)
class Job:
    header: Json
    arrays: Arrays
    table: FeatureTable
    estimator: Any
    """An unfitted estimator, or a FittedEstimator from an earlier job."""
    sklearn_config: Json


@dataclass(frozen=True)
class JobResult:
    outputs: Arrays
    seconds: float
    fitted: FittedEstimator | None


def run_job(job: Job) -> JobResult:
    header, fitted, start_time = job.header, job.estimator, time.perf_counter()
    is_fitted = isinstance(fitted, FittedEstimator)
    # The user did not choose a remedy's settings, so warnings about them would only confuse.
    is_remedy = header.get("on_error") == "ignore"
    with (
        config_context(**job.sklearn_config),
        _seed_global_generators(header["seed"]),
        warnings.catch_warnings(action="ignore") if is_remedy else nullcontext(),
    ):
        if not is_fitted:
            frame = job.table.build_frame(strip_prefix("train", job.arrays))
            fitted = FittedEstimator.fit(job.estimator, frame, job.arrays, header["classes"])
        outputs = {
            part: _predict_part(fitted, job.table, strip_prefix(part, job.arrays))
            for part in header["parts"]
        }
    is_returned = header["keeps_estimator"] and not is_fitted
    return JobResult(outputs, time.perf_counter() - start_time, fitted if is_returned else None)


def _predict_part(fitted: FittedEstimator, table: FeatureTable, rows: Arrays) -> Floats:
    chunks: list[Floats] = [np.empty((0, fitted.class_count) if fitted.class_count else 0)]
    for frame in table.iterate_frames(rows):
        chunks.append(fitted.predict(frame))
        try:
            check_outputs(chunks[-1], len(frame), fitted.class_count)
        except InvalidInput as error:
            raise ValueError(error.message) from None
    return np.concatenate(chunks)


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Make an estimator without a `random_state` repeatable, and then restore the generators."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.manual_seed(seed)
        yield
