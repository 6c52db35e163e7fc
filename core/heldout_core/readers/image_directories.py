"""The labels and partitions that the directories of image files stand for."""

import re
from collections import defaultdict

import pandas as pd

from heldout_core.readers.images import SPLIT_COLUMN, TARGET

_PART_NAME = re.compile(
    r"(?i)(.*[-_ ])?((?P<train>train(ing)?)|(?P<validation>val(id(ation)?)?|dev)"
    r"|(?P<test>test(ing)?|eval(uation)?|holdout))"
    r"([-_ ]?(set|data|images|labels))?"
)
type _Directories = dict[str, list[str]]
"""By a file's path, the names of its remaining directories, outermost first."""


def describe_directories(paths: list[str]) -> pd.DataFrame:
    """Return the columns `label` and `split` by path. Null where the directories give none."""
    subtrees = _find_subtrees({path: path.split("/")[:-1] for path in paths})
    if _are_partitions(subtrees):
        labels, splits = _describe_partitions(subtrees)
    else:
        labels, splits = _label_paths(subtrees), _find_parts_below_classes(subtrees)
    columns = {TARGET: labels, SPLIT_COLUMN: splits}
    return pd.DataFrame(
        {name: pd.Series(values, dtype="str").reindex(paths) for name, values in columns.items()}
    )


def _are_partitions(subtrees: dict[str, _Directories]) -> bool:
    """`train` may also be a class, next to `bus` and `car`."""
    parts = {*map(match_part, subtrees)} - {None}
    if "train" not in parts:
        return False
    # Only `train` has classes if the other directories hold images to predict on.
    nested_parts = {
        match_part(name) for name in subtrees if len(_find_subtrees(subtrees[name])) > 1
    }
    return len(parts) > 1 or nested_parts == {"train"}


def _describe_partitions(
    subtrees: dict[str, _Directories],
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the labels and the partitions by path."""
    parts = {name: part for name in subtrees if (part := match_part(name))}
    labels = {name: _label_paths(_find_subtrees(subtrees[name])) for name in parts}
    classes = {label for name in parts if parts[name] == "train" for label in labels[name].values()}
    # `test/cat` has the class of `train/Cat`.
    spellings = {label.casefold(): label for label in sorted(classes)}
    path_labels: dict[str, str] = {}
    for part_labels in labels.values():
        renamed = {
            path: label if label in classes else spellings.get(label.casefold(), label)
            for path, label in part_labels.items()
        }
        # A single directory of another name, such as `test/unknown`, is not a class.
        if len(names := {*renamed.values()}) > 1 or names <= classes:
            path_labels |= renamed
    return path_labels, {path: parts[name] for name in parts for path in subtrees[name]}


def _find_parts_below_classes(subtrees: dict[str, _Directories]) -> dict[str, str]:
    """Return the partitions by path, if all files are in directories such as `cat/train`."""
    splits = {}
    for subtree in subtrees.values():
        for path, names in subtree.items():
            if not (part := names and match_part(names[0])):
                return {}
            splits[path] = part
    return splits


def _find_subtrees(directories: _Directories) -> dict[str, _Directories]:
    """Group the files by directory, at the first level that has several, or else at the last."""
    subtrees: dict[str, _Directories] = defaultdict(dict)
    for path, names in directories.items():
        if names:
            subtrees[names[0]][path] = names[1:]
    if len(subtrees) == 1:
        return _find_subtrees(*subtrees.values()) or subtrees
    return subtrees


def _label_paths(subtrees: dict[str, _Directories]) -> dict[str, str]:
    return {path: name for name, subtree in subtrees.items() for path in subtree}


def match_part(name: str) -> str | None:
    """Return the partition that the name of a directory or a table stands for."""
    match = _PART_NAME.fullmatch(name)
    return match and next(part for part, text in match.groupdict().items() if text)
