"""Shortening and wrapping of labels, such that different names never look the same."""

import textwrap
from collections import Counter
from collections.abc import Sequence

MAX_LABEL_LENGTH = 44
MAX_LINE_LENGTH, MAX_WRAPPED_LENGTH = 32, 90
# The number of characters that stay visible before the first difference between two labels.
CONTEXT_LENGTH = 4


def truncate_text(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    [shortened] = shorten_labels([text], max_length)
    return shortened


def shorten_labels(labels: Sequence[str], max_length: int = MAX_LABEL_LENGTH) -> list[str]:
    """Return at most `max_length` characters of each label. Distinct labels stay distinct."""
    ordered = sorted(set(labels))
    shortened: dict[str, str] = {}
    for index, label in enumerate(ordered):
        # In sorted order, the longest common prefix is shared with an adjacent label.
        neighbours = ordered[max(index - 1, 0) : index] + ordered[index + 1 : index + 2]
        prefix_lengths = [_find_first_difference(label, other) for other in neighbours]
        shortened[label] = _elide_text(label, max(prefix_lengths, default=0), max_length)
    counts = Counter(shortened.values())
    for number, label in enumerate(dict.fromkeys(labels), start=1):
        if counts[shortened[label]] > 1:
            suffix = f" #{number}"
            shortened[label] = shortened[label][: max_length - len(suffix)] + suffix
    return [shortened[label] for label in labels]


def wrap_labels(labels: Sequence[str]) -> list[str]:
    return [
        textwrap.fill(label, MAX_LINE_LENGTH)
        for label in shorten_labels(labels, MAX_WRAPPED_LENGTH)
    ]


def _find_first_difference(first: str, second: str) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def _elide_text(text: str, difference_index: int, max_length: int) -> str:
    """Replace the middle by an ellipsis, unless that would hide `text[difference_index]`."""
    # XML forbids control characters.
    text = "".join(character if character.isprintable() else " " for character in text)
    if len(text) <= max_length:
        return text
    head_length = max_length // 2
    tail_start = len(text) - (max_length - head_length - 1)
    if not head_length <= difference_index < tail_start:
        return f"{text[:head_length]}…{text[tail_start:]}"
    head = text[: max_length // 3]
    window_start = difference_index - CONTEXT_LENGTH
    return f"{head}…{text[window_start : window_start + max_length - len(head) - 2]}…"
