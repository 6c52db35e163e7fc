"""Converting a column of dates to the local times and instants that a model's features use."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel

from heldout_core.arrays import Floats

type Dates = NDArray[np.datetime64]


@dataclass(frozen=True)
class Times:
    instants: Dates
    local_times: Dates
    warning: str | None


class ColumnTimeZone(BaseModel):
    """The time zones of one date column in the training data."""

    name: str | None = None
    """Such as `Asia/Tokyo` or `+09:00`. None if the column has several zones, or none."""
    utc_offsets: list[float] = []
    """The distinct offsets, in seconds. Empty if no time has a zone."""

    @classmethod
    def infer(cls, name: str | None, utc_offsets: Floats) -> Self:
        """`name` is the zone that the file declares, if it does."""
        distinct = np.unique(utc_offsets[~np.isnan(utc_offsets)]).tolist()
        if name is None and len(distinct) == 1:
            name = _format_offset(distinct[0])
        return cls(name=name, utc_offsets=distinct)

    @property
    def is_utc(self) -> bool:
        return self.name in ("UTC", "Etc/UTC", "+00:00")

    def convert(self, column: str, dates: Dates, utc_offsets: Floats) -> Times:
        """`dates` are in UTC, or as written where `utc_offsets` is NaN.

        Each time keeps its own local time. UTC does not determine the local hour, so a time is
        converted to the training zone if either zone is UTC.
        """
        is_naive = np.isnan(utc_offsets) & ~np.isnat(dates)
        is_zoned, instants = ~np.isnan(utc_offsets), dates
        if self.name:
            zone_offsets = compute_utc_offsets(dates, self.name)
            is_converted = is_zoned & ((utc_offsets == 0) | self.is_utc)
            utc_offsets = np.where(is_converted, zone_offsets, utc_offsets)
            is_unexpected = is_zoned & (utc_offsets != zone_offsets)
            instants = np.where(is_naive, _convert_to_utc(dates, self.name), dates)
        else:
            is_unexpected = is_zoned & ~np.isin(utc_offsets, self.utc_offsets)
            # An offset of 0 throughout may be UTC, even if some training times had it as local.
            if len(self.utc_offsets) > 1 and not utc_offsets[is_zoned].any():
                is_unexpected = is_zoned
        local_times = compute_local_times(dates, utc_offsets)
        warning = None
        if self.utc_offsets and is_naive.any():
            warning = (
                f"Column '{column}' has times without a zone, but had zones in training. They are "
                f"read as local times{f' in {self.name}' if self.name else ''}. Add their zone."
            )
        elif is_unexpected.any():
            warning = (
                f"Column '{column}' has times whose UTC offset may not match the training data. "
                "Their local time is used as written. If that is wrong, convert them first."
            )
        return Times(instants if self.utc_offsets else local_times, local_times, warning)


def compute_local_times(dates: Dates, utc_offsets: Floats) -> Dates:
    return np.asarray(dates + np.nan_to_num(utc_offsets).astype("timedelta64[s]"))


def compute_utc_offsets(instants: Dates, time_zone: str) -> Floats:
    """The offset of `time_zone` at each instant, in seconds. NaN for NaT."""
    zoned = pa.array(instants).cast(pa.timestamp("us", time_zone))
    local_times = pc.local_timestamp(zoned).to_numpy(zero_copy_only=False)
    return np.asarray((local_times - instants) / np.timedelta64(1, "s"))


def _convert_to_utc(local_times: Dates, time_zone: str) -> Dates:
    zoned = pc.assume_timezone(
        pa.array(local_times), time_zone, ambiguous="earliest", nonexistent="earliest"
    )
    return np.asarray(zoned.to_numpy(zero_copy_only=False))


def _format_offset(seconds: float) -> str | None:
    """None for an offset of a day or more, which no zone has."""
    hours, minutes = divmod(round(abs(seconds) / 60), 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}" if hours < 24 else None
