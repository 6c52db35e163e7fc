"""Keeping a table's test rows when the task that is inferred for its target changes."""

from heldout_core.data.spec import SplitSpec
from heldout_core.data.split import Parts, PreviousSplitLoader
from heldout_core.data.split_rule import SplitRule
from heldout_core.readers.table import Table


def include_regression_splits(
    load_split: PreviousSplitLoader, table: Table, spec: SplitSpec
) -> PreviousSplitLoader:
    """A loader that gives a classification without a split the split of an earlier regression.

    The ledger stores splits by rule, and a rule includes the task. The same numbers can be inferred
    as amounts in one upload and as classes in another: after an upgrade, or as a Categorical.
    """

    def load_either_split(rule: SplitRule) -> Parts | None:
        parts = load_split(rule)
        if parts is None and rule.task == "classification" and table.types[rule.target] == "number":
            return load_split(SplitRule.infer(table, rule.target, "regression", spec))
        return parts

    return load_either_split
