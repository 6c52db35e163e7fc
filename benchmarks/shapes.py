"""Seeded synthetic tables of typical shapes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

VALIDATION_FRACTION = TEST_FRACTION = 0.15


@dataclass(frozen=True)
class Shape:
    row_count: int
    column_count: int
    class_count: int  # 0 for a regression
    features: str = "independent"

    def __str__(self):
        task = f"{self.class_count} classes" if self.class_count else "regression"
        return f"{self.row_count:,} x {self.column_count:,}, {self.features}, {task}"

    def make_frame(self, seed=0):
        """The target is `y`. About a fifth of the columns are informative, and at most 30."""
        rng = np.random.default_rng([seed, self.row_count, self.column_count])
        x = rng.normal(size=(self.row_count, self.column_count))
        if self.features == "collinear":
            # Linear combinations of a few latent factors, plus small independent noise.
            latent_factors = rng.normal(size=(self.row_count, max(self.column_count // 10, 2)))
            x = (
                latent_factors @ rng.normal(size=(latent_factors.shape[1], self.column_count))
                + 0.05 * x
            )
        frame = pd.DataFrame(x.round(4)).add_prefix("x")
        if self.features == "categorical":
            for index in range(self.column_count - self.column_count // 5):
                level_count = rng.integers(3, 25)
                codes = rng.choice(
                    level_count, self.row_count, p=rng.dirichlet(np.full(level_count, 2.0))
                )
                frame[f"x{index}"] = pd.Series([f"level {code}" for code in range(level_count)])[
                    codes
                ].array
                x[:, index] = rng.normal(size=level_count)[codes]
        informative_indices = rng.permutation(self.column_count)[
            : np.clip(self.column_count // 5, 4, 30)
        ]
        scores = x[:, informative_indices] @ rng.normal(
            size=(len(informative_indices), max(self.class_count, 1))
        )
        scores = 1.5 * (scores - scores.mean(axis=0)) / scores.std(axis=0)
        if not self.class_count:
            return frame.assign(y=(scores[:, 0] + rng.normal(size=self.row_count)).round(4))
        labels = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
        return frame.assign(
            y=pd.Series([f"c{code:02}" for code in range(self.class_count)])[labels].array
        )

    def make_split_column(self):
        """A column for `split.column`, so that a peer can use the same rows."""
        boundaries = (
            np.array([1 - VALIDATION_FRACTION - TEST_FRACTION, 1 - TEST_FRACTION]) * self.row_count
        )
        return np.array(["train", "validation", "test"])[
            boundaries.searchsorted(np.arange(self.row_count))
        ]


def write_csv(frame, file):
    """Write the cells as `to_csv` would, ten times as fast."""
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), file, options)


SHAPE_MATRIX = [
    Shape(300, 5, 2),
    Shape(3_000, 40, 26),
    Shape(10_000, 20, 0),
    Shape(30_000, 100, 4),
    Shape(100_000, 50, 10),
    Shape(1_000_000, 20, 2),
    Shape(600, 5_000, 2),
    Shape(1_500, 2_500, 0),
    Shape(2_000, 30, 3, "collinear"),
    Shape(5_000, 300, 5, "collinear"),
    Shape(50_000, 80, 2, "collinear"),
    Shape(40_000, 200, 0, "collinear"),
    Shape(5_000, 15, 2, "categorical"),
    Shape(40_000, 25, 3, "categorical"),
    Shape(100_000, 10, 0, "categorical"),
    Shape(2_000_000, 8, 0),
    Shape(300, 10_000, 0),
]
