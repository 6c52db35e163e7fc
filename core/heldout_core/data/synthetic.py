"""Built-in problems whose true function is known, and which yield any number of fresh rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from heldout_core.arrays import Floats, Labels, Values
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.readers.table import Table

TARGET = "target"
CLASSES = ["no", "yes"]
# Separate random streams keep the table's rows, including its test rows, out of `draw_rows`.
TABLE_STREAM, FRESH_STREAM = 1, 2


@dataclass(frozen=True)
class SyntheticProblem:
    description: str
    feature_count: int
    function: Callable[[Values], Floats]
    """The target's mean, or the probability of `yes`."""
    noise_std: float | None
    """The standard deviation of a regression's normal noise. None for classes."""
    default_train_size: int
    """A training size at which both bias and variance are substantial."""
    row_count: int = 2000
    is_uniform: bool = False
    """Features are uniform from -1 to 1. Otherwise they are standard normal."""

    @property
    def columns(self) -> list[str]:
        return [f"x{number}" for number in range(1, self.feature_count + 1)]

    @property
    def classes(self) -> list[str]:
        return CLASSES if self.noise_std is None else []

    def matches_schema(self, feature_schema: FeatureSchema) -> bool:
        """Whether the schema has the target and features for which `function` is true."""
        expected = TARGET, self.classes, self.columns
        return (
            feature_schema.target,
            feature_schema.classes,
            list(feature_schema.columns),
        ) == expected

    def make_table(self) -> Table:
        values, labels = self._draw_sample(self.row_count, np.random.default_rng([TABLE_STREAM, 0]))
        target = pd.Series(np.take(CLASSES, labels)).astype("str") if self.classes else labels
        return Table.from_frame(
            pd.DataFrame(values, columns=self.columns).assign(**{TARGET: target})
        )

    def draw_rows(self, row_count: int, seed: int) -> tuple[Values, Labels]:
        return self._draw_sample(row_count, np.random.default_rng([FRESH_STREAM, seed]))

    def compute_noise_variance(self, values: Values) -> Floats:
        """Return the expected squared error or Brier score of the true function at each row."""
        if self.noise_std is not None:
            return np.full(len(values), self.noise_std**2)
        probabilities = self.function(values)
        return probabilities * (1 - probabilities)

    def _draw_sample(self, row_count: int, generator: np.random.Generator) -> tuple[Values, Labels]:
        shape = row_count, self.feature_count
        values = (
            generator.uniform(-1, 1, shape) if self.is_uniform else generator.normal(size=shape)
        )
        true_values = self.function(values)
        if self.noise_std is None:
            return values, (generator.random(row_count) < true_values).astype(np.intp)
        return values, true_values + generator.normal(0, self.noise_std, row_count)


SYNTHETIC = {
    "synthetic-sine": SyntheticProblem(
        "sin(π x1), plus noise",
        feature_count=1,
        function=lambda x: np.sin(np.pi * x[:, 0]),
        noise_std=0.4,
        default_train_size=40,
        is_uniform=True,
    ),
    "synthetic-linear": SyntheticProblem(
        "the sum of ten features over √10, plus noise",
        feature_count=10,
        function=lambda x: np.asarray(x.sum(axis=1) / np.sqrt(10)),
        noise_std=0.5,
        default_train_size=40,
    ),
    "synthetic-circle": SyntheticProblem(
        "two classes with a blurred circle between them",
        feature_count=2,
        function=lambda x: np.asarray(expit(5 - 8 * np.square(x).sum(axis=1))),
        noise_std=None,
        default_train_size=100,
        is_uniform=True,
    ),
    "synthetic-noise": SyntheticProblem(
        "coin flips, and 1,000 features that say nothing of them",
        feature_count=1000,
        function=lambda x: np.full(len(x), 0.5),
        noise_std=None,
        default_train_size=40,
        row_count=200,
    ),
}
