"""Deciding what must stay together or in order when a table's rows are split."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from heldout_core.arrays import Ints, find_unique
from heldout_core.data.duplicates import (
    drop_unique_columns,
    find_true_duplicates,
    group_equal_rows,
    select_content_columns,
)
from heldout_core.data.identifiers import (
    find_group_column,
    find_identifiers,
    is_numeric_time,
    is_sorted_by,
)
from heldout_core.data.row_keys import (
    combine_columns,
    encode_groups,
    is_sorted_by_class,
    isolate_missing,
    rank_file_order,
)
from heldout_core.data.sampling import RowSplitter
from heldout_core.data.spec import AUTO, SplitSpec, Task
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_count, format_list
from heldout_core.readers.table import Table
from heldout_core.schema import Finding

MIN_GROUPS_PER_CLASS = 3
# In the frame of an image set, but not among its `types`: equal for images that stay together.
DUPLICATE_GROUP_COLUMN = "(near-duplicates)"
# In a panel, this share of the latest rows belongs to groups that earlier rows have too.
MIN_RECURRING_SHARE, EARLY_QUANTILE = 0.8, 0.7
# An unsorted table is a panel if it has this many times, and this share of (group, time) pairs.
MIN_PANEL_TIMES, MIN_PANEL_DENSITY = 10, 0.5


@dataclass(frozen=True)
class SplitRule:
    target: str
    task: Task
    spec: SplitSpec  # no field is `auto`, except `duplicates`
    identifiers: dict[str, int]  # with their confidences
    labelled_row_count: int | None = None  # None for images, which all have a label

    @classmethod
    def infer(cls, table: Table, target: str, task: Task, spec: SplitSpec) -> SplitRule:
        """Return the rule that the columns' names and order suggest, which is that of format 1."""
        # Codes such as years or subject numbers are judged by their numeric values.
        table = table.convert_codes(table.code_columns)
        frame, reserved_columns = table.frame, (target, spec.column)
        candidates = [name for name, kind in table.types.items() if kind not in ("text", "image")]
        identifiers = find_identifiers(
            frame, [name for name in candidates if name not in reserved_columns]
        )
        spec = spec.model_copy(
            update={
                "group": _resolve_columns(table, spec.group, "split.group", reserved_columns),
                "time": _resolve_columns(table, spec.time, "split.time", reserved_columns),
            }
        )
        check_column_types(table, spec)
        if spec.time == AUTO:
            time = _find_sorted_time(table, {*reserved_columns, *spec.group_columns})
            spec = spec.model_copy(update={"time": time})
        if spec.group == AUTO:
            group = find_group_column(
                frame,
                {name: identifiers[name] for name in identifiers if name not in spec.time_columns},
            )
            if group and task == "classification":
                groups = encode_groups(frame, [group])
                group = group if has_enough_groups_per_class(groups, frame[target]) else None
            spec = spec.model_copy(update={"group": group})
        if common_columns := set(spec.group_columns) & set(spec.time_columns):
            raise InvalidInput(
                f"split.group and split.time are both '{min(common_columns)}'. Set one of them to "
                "null.",
                "split.group",
            )
        # A split by time keeps adjacent rows together already.
        if spec.adjacent_rows == AUTO or spec.time:
            spec = spec.model_copy(update={"adjacent_rows": "independent"})
        return cls(target, task, spec, identifiers, len(frame))

    @property
    def is_in_file_order(self) -> bool:
        return self.spec.adjacent_rows == "together"

    def replace_spec(self, fields: Mapping[str, Any]) -> SplitRule:
        return replace(self, spec=self.spec.model_copy(update=fields))

    def describe_group_key(self) -> str:
        names = _quote_names(self.spec.group_columns)
        return f"stem of {names}" if self.spec.group_stem else names

    def select_content_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        ignored_columns = {*self.identifiers, str(self.spec.column)}
        return select_content_columns(frame, ignored_columns)

    def encode_strata(self, frame: pd.DataFrame) -> Ints:
        if self.task == "regression":
            return np.zeros(len(frame), dtype=np.intp)
        return pd.factorize(frame[self.target], sort=True)[0]

    def build_splitter(self, frame: pd.DataFrame) -> tuple[RowSplitter, list[Finding]]:
        """Return the splitter and its findings. No row of `frame` may lack the target or time."""
        strata = self.encode_strata(frame)
        groups, findings = self._group_duplicates(frame, strata)
        times = None
        if names := self.spec.time_columns:
            times = combine_columns(frame, names)
            message = (
                f"The rows are split by time, in the order of {_quote_names(names)}: models train "
                "on the past and are scored on what follows."
            )
            findings.insert(0, Finding(code="split_by_time", columns=names, message=message))
        elif self.is_in_file_order:
            times = rank_file_order(strata)
            if groups is not None:
                # Copies take the position of the first, so that no row is left out between parts.
                times = pd.Series(times).groupby(groups).transform("min").to_numpy()
                groups = None
            order = "within each class" if is_sorted_by_class(strata) else "of the file"
            message = (
                f"Adjacent rows stay together: the split follows the row order {order}, so models "
                "train on the first rows and are scored on those that follow."
            )
            findings.insert(0, Finding(code="split_by_order", message=message))
        if names := self.spec.group_columns:
            column_groups = encode_groups(frame, names, self.spec.group_stem)
            key = self.describe_group_key()
            message = (
                f"Rows with the same {key} stay on one side ({column_groups.max() + 1:,} groups), "
                "so the scores are for new groups."
            )
            column_groups = isolate_missing(column_groups)
            groups = column_groups if groups is None else _merge_groups(column_groups, groups)
            findings.insert(0, Finding(code="split_by_group", columns=names, message=message))
        return RowSplitter(strata, groups, times), findings

    def _group_duplicates(
        self, frame: pd.DataFrame, strata: Ints
    ) -> tuple[Ints | None, list[Finding]]:
        if DUPLICATE_GROUP_COLUMN in frame:
            image_groups = frame[DUPLICATE_GROUP_COLUMN]
            return None if image_groups.is_unique else pd.factorize(image_groups)[0], []
        content = self.select_content_columns(frame)
        if self.spec.duplicates == "auto":
            content = drop_unique_columns(content, strata, {self.target, *self.spec.time_columns})
        groups = group_equal_rows(content)
        if not (repeat_count := len(frame) - groups.max(initial=-1) - 1):
            return None, []
        summary = f"{format_count(repeat_count, 'row repeats', 'rows repeat')} an earlier row."
        if self.spec.duplicates == "independent":
            message = f"{summary} As asked, they are split independently, which can inflate scores."
            return None, [Finding(code="copies_independent", message=message)]
        if self.spec.duplicates == "auto":
            groups = find_true_duplicates(content, groups, strata)
        if not (duplicate_count := len(frame) - groups.max() - 1):
            message = (
                f"{summary} With so few likely rows that is chance, and they are split as usual. "
                "Set split.duplicates to 'together' to keep them on one side."
            )
            return None, [Finding(code="equal_by_chance", message=message)]
        if duplicate_count < repeat_count:
            summary += (
                f" Of those, {repeat_count - duplicate_count:,} are a usual row, and are split as "
                "usual."
            )
        message = (
            f"{summary} Copies stay on one side of each split, so no model is scored on a row that "
            "it trained on. Set split.duplicates to 'independent' to split them as usual."
        )
        # Duplicates have equal times, so the split by time already keeps them together.
        is_grouped_by_time = self.spec.time and set(self.spec.time_columns) <= set(content.columns)
        return None if is_grouped_by_time else groups, [
            Finding(code="copies_together", message=message)
        ]

    def report_unused_dates(self, table: Table) -> list[Finding]:
        date_columns = [
            name
            for name, column_type in table.types.items()
            if column_type == "date" and name not in self.spec.group_columns
        ]
        if self.spec.time or self.is_in_file_order or not date_columns:
            return []
        message = (
            f"The rows are not split by time. If the model is to predict later rows, set "
            f"split.time to '{date_columns[0]}'."
        )
        return [Finding(code="not_split_by_time", columns=date_columns, message=message)]


def has_enough_groups_per_class(groups: Ints, labels: pd.Series[Any]) -> bool:
    """If a class has few groups, the task is to recognize the groups, so they are not held out."""
    codes, classes = pd.factorize(labels)
    pairs = find_unique((groups * len(classes) + codes)[(groups >= 0) & (codes >= 0)])
    group_counts = np.bincount(pairs % len(classes), minlength=len(classes))
    return bool(np.median(group_counts) >= MIN_GROUPS_PER_CLASS)


def recurs_over_time(groups: Ints, times: Ints) -> bool:
    """Whether the latest rows mostly belong to groups that earlier rows have too."""
    is_early = times <= np.quantile(times, EARLY_QUANTILE)
    is_known = np.isin(groups[~is_early], groups[is_early])
    return bool(is_known.size and is_known.mean() >= MIN_RECURRING_SHARE)


def is_panel(groups: Ints, times: Ints) -> bool:
    """Whether most groups have a row at most times."""
    time_count = times.max() + 1
    pair_count = len(find_unique(groups * time_count + times))
    is_dense = pair_count >= MIN_PANEL_DENSITY * (groups.max() + 1) * time_count
    return bool(time_count >= MIN_PANEL_TIMES and is_dense and recurs_over_time(groups, times))


def _find_sorted_time(table: Table, excluded_names: set[str | None]) -> str | None:
    frame = table.frame
    types = {name: table.types[name] for name in table.types if name not in excluded_names}
    names = [name for name in types if types[name] == "date"]
    names += [
        name
        for name in types
        if types[name] == "number"
        and not table.is_text_in_format_1(name)
        and is_numeric_time(name, table.numbers[name])
    ]
    return next((name for name in names if is_sorted_by(frame[name])), None)


def check_column_types(table: Table, spec: SplitSpec) -> None:
    for name in spec.time_columns:
        if table.types[name] not in ("date", "number"):
            message = (
                f"split.time requires a date or number column, but '{name}' has type "
                f"'{table.types[name]}'. Upload it with type 'date'."
            )
            raise InvalidInput(message, "split.time")
    if spec.group_stem and table.types[name := spec.group_columns[0]] in ("date", "number"):
        message = (
            f"split.group_stem requires a column of strings, but '{name}' has type "
            f"'{table.types[name]}'. Remove split.group_stem."
        )
        raise InvalidInput(message, "split.group_stem")


def _resolve_columns(
    table: Table,
    names: str | list[str] | None,
    field_path: str,
    reserved_columns: tuple[str | None, ...],
) -> str | list[str] | None:
    def resolve_column(name: str) -> str:
        if (column := table.find_column(name, field_path)) in reserved_columns:
            raise InvalidInput(
                f"{field_path}='{column}' is the target or split.column. Name another column.",
                field_path,
            )
        return column

    if isinstance(names, list):
        return list(dict.fromkeys(map(resolve_column, names)))
    return names if names is None or names == AUTO else resolve_column(names)


def _quote_names(names: list[str]) -> str:
    return format_list([f"'{name}'" for name in names])


def _merge_groups(first: Ints, second: Ints) -> Ints:
    """Return the connected components of rows that share a group in `first` or in `second`."""
    offset = first.max() + 1
    node_count = offset + second.max() + 1
    graph = coo_array(
        (np.ones(len(first)), (first, offset + second)), shape=(node_count, node_count)
    )
    return np.asarray(connected_components(graph, directed=False)[1][first])
