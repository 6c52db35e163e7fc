"""The part of a run's spec that concerns its data."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from heldout_core.schema import Seed, Spec

Task = Literal["classification", "regression"]
DisplayName = Annotated[str, Field(min_length=1, max_length=200)]
ColumnList = Annotated[list[str], Field(min_length=1, max_length=20)]
AUTO = "auto"


class SplitSpec(Spec):
    """How rows are assigned to training, validation and test."""

    validation: float = Field(default=0.15, ge=0, lt=1)
    """Fraction of the rows on which models are compared. 0 trains on all unsealed rows."""
    test: float = Field(default=0.15, gt=0, lt=1)
    """Fraction of the rows that are sealed for the one test evaluation."""
    seed: Seed = 42
    """Used only for the split, so that another run seed keeps the same test rows."""
    duplicates: Literal["auto", "together", "independent"] = "auto"
    """Whether copies of a row stay on one side. `auto` does so unless they are equal by chance."""
    group: str | ColumnList | None = AUTO
    """Rows that share this column's value, or those of a list of columns, stay on one side. `auto`:
    an identifier that repeats, or entities that an experiment finds."""
    group_stem: int | None = Field(default=None, ge=1, le=100)
    """Group by this many leading segments of the `group` column: 1 reads `P17_left` as `P17`."""
    time: str | ColumnList | None = AUTO
    """Earlier rows train and later ones are scored. A list has the largest unit first. `auto`: a
    date by which the table is sorted, or a time that an experiment finds."""
    adjacent_rows: Literal["auto", "together", "independent"] = "auto"
    """`together` splits in file order. `auto` does so if an experiment shows that shuffling
    flatters the scores."""
    column: str | None = None
    """A column that holds `train`, `validation` or `test` for each row, in place of fractions."""
    test_dataset: str | None = Field(default=None, max_length=100)
    """The id of an upload that holds the test rows. Validation rows come from the training rows."""

    @property
    def group_columns(self) -> list[str]:
        return _list_columns(self.group)

    @property
    def time_columns(self) -> list[str]:
        return _list_columns(self.time)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.group_stem and len(self.group_columns) != 1:
            raise ValueError(
                f"split.group_stem={self.group_stem} requires split.group to name one column, got "
                f"{self.group!r}."
            )
        if self.column is not None and self.test_dataset is not None:
            raise ValueError(
                f"split.column={self.column!r} and split.test_dataset={self.test_dataset!r} both "
                "define the test rows. Remove one of them."
            )
        if self.validation + self.test >= 1:
            raise ValueError(
                "split.validation + split.test must be below 1, "
                f"got {self.validation} + {self.test}."
            )
        return self


def _list_columns(field_value: str | list[str] | None) -> list[str]:
    if isinstance(field_value, list):
        return field_value
    return [] if field_value is None or field_value == AUTO else [field_value]


class DisplayNames(Spec):
    """Names for tables and plots. Specs and predictions keep the names in the file."""

    columns: dict[str, DisplayName] = {}
    """By column name."""
    classes: dict[str, DisplayName] = {}
    """By label."""


class DataSpec(Spec):
    dataset: str = Field(max_length=100)
    """The id of an upload, or the name of a built-in data set."""
    target: str | None = None
    """The column to predict. A built-in data set supplies its own."""
    task: Task | None = None
    """By default, inferred from the target's values."""
    positive: str | bool | int | float | None = None
    """The class that precision, recall and ROC AUC are about. Of two, by default the rarer."""
    features: list[str] | None = Field(default=None, min_length=1)
    """The columns to use. By default all but IDs, free text, constants and target copies."""
    exclude: list[str] = []
    """Columns to leave out."""
    weight: str | None = None
    """A column of non-negative row weights, for fitting and for every score. Not a feature."""
    split: SplitSpec = SplitSpec()
    """How rows are assigned to training, validation and test."""
    display_names: DisplayNames = DisplayNames()
    """The names of columns and classes in tables and plots."""

    @property
    def keeps_constant_columns(self) -> bool:
        return False
