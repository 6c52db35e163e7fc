"""The decisions that parsed a training column, under which its test and new cells are parsed."""

from typing import Literal, Self

import numpy as np
from pydantic import ConfigDict

from heldout_core.arrays import Floats, Mask
from heldout_core.schema import StoredModel

DecimalMark = Literal[".", ","]
DEFAULT_MAX_YEAR = 2068
MEDIAN_SAMPLE_SIZE = 1000
# Two readings of a cell differ by a factor of 100 or 1,000, so this factor separates them.
PLAUSIBLE_FACTOR = 10


class ValueRange(StoredModel):
    """The scale of a number column. Magnitudes are absolute values other than zero."""

    minimum: float
    maximum: float
    min_magnitude: float
    median_magnitude: float

    @classmethod
    def from_values(cls, values: Floats) -> Self | None:
        """None if every value is zero or NaN."""
        magnitudes = np.abs(values)
        if not len(magnitudes := magnitudes[magnitudes > 0]):
            return None
        sample = np.sort(magnitudes[:: len(magnitudes) // MEDIAN_SAMPLE_SIZE + 1])
        return cls(
            minimum=np.fmin.reduce(values),
            maximum=np.fmax.reduce(values),
            min_magnitude=magnitudes.min(),
            median_magnitude=sample[len(sample) // 2],
        )

    def is_plausible(self, values: Floats) -> Mask:
        """A mask of the `values` that are within PLAUSIBLE_FACTOR of this range's magnitudes."""
        low = self.min_magnitude / PLAUSIBLE_FACTOR
        high = max(self.maximum, -self.minimum) * PLAUSIBLE_FACTOR
        return (np.abs(values) >= low) & (np.abs(values) <= high)


class ColumnFormat(StoredModel):
    """The defaults parse as format 1 did, which stored no decisions."""

    model_config = ConfigDict(frozen=True)

    missing: list[str] = []
    """The missing-value markers that occur in the column."""
    sentinels: list[float] = []
    """Numbers such as -999 that are missing values."""
    decimal: DecimalMark | None = None
    """None if no cell needed one, as in a typed file or with plain numbers such as 1.5."""
    unit: str | None = None
    """The currency or percent sign of the cells."""
    is_duration: bool = False
    """Whether the numbers are the seconds of times of day or durations."""
    max_year: int | None = None
    """The latest year that two digits can stand for. By default, DEFAULT_MAX_YEAR."""
    has_slash_dates: bool = False
    """Whether the column's date order comes from dates without dots, such as 1/25/2024."""
    value_range: ValueRange | None = None
    """From a run's unsealed rows."""
    ambiguous_numbers: list[float] = []
    """From a run's unsealed rows: the values of several categories, as 1.1 is of 1.1 and 1.10."""


DEFAULT_FORMAT = ColumnFormat()
