"""The settings of boosted trees."""

from typing import Literal, Self

from pydantic import Field

from heldout_core import limits
from heldout_core.models.base import ModelSpec
from heldout_core.schema import Row


class TreesSpec(ModelSpec):
    """Gradient-boosted decision trees on binned features."""

    family: Literal["boosted_trees"] = "boosted_trees"
    rounds: int = Field(default=300, ge=1, le=limits.EPOCHS)
    """The maximum boosting rounds. Each adds one tree, or one per class with over two classes."""
    learning_rate: float = Field(default=0.1, gt=0, le=10)
    """The shrinkage factor that multiplies each tree's output."""
    leaves: int = Field(default=31, ge=2, le=4096)
    """The maximum number of leaves in a tree."""
    min_leaf_rows: int = Field(default=20, ge=1, le=10**9)
    """The minimum number of training rows in a leaf."""
    l2: float = Field(default=1.0, ge=0, le=1e12)
    """The L2 penalty on leaf values. It most shrinks leaves with a small sum of Hessians."""
    row_fraction: float = Field(default=1.0, gt=0, le=1)
    """The fraction of the training rows that each tree is grown on."""
    column_fraction: float = Field(default=1.0, gt=0, le=1)
    """The fraction of the columns that each tree may split on."""
    random_splits: bool = False
    """Try one random threshold for each column, as extremely randomized trees do."""
    min_category_rows: int | None = Field(default=None, ge=1, le=10**9)
    """The minimum rows on each side of a split by category. By default, up to 100."""
    patience: int | None = Field(default=10, ge=1, le=10_000)
    """Stop after this many rounds without improvement and keep the best; null keeps all rounds."""

    @property
    def is_seeded(self) -> bool:
        return self.random_splits or min(self.row_fraction, self.column_fraction) < 1

    def resolve_defaults(self, is_image_data: bool) -> Self:
        return self.model_copy(update={"scaling": self.scaling or "none"})

    @property
    def stops_early(self) -> bool:
        return self.patience is not None

    def freeze_iteration_count(self, statistics: Row) -> Self:
        return self.model_copy(
            update={"patience": None, "rounds": max(statistics["best_round"], 1)}
        )

    def get_label(self) -> str:
        splits_label = ", random splits" if self.random_splits else ""
        return f"boosted trees, {self.leaves} leaves{splits_label}{self.label_suffix}"

    def get_max_leaves(self, row_count: int) -> int:
        return min(self.leaves, max(row_count // self.min_leaf_rows, 1))
