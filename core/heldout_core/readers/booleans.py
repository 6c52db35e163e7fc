"""The spellings of boolean values."""

from collections.abc import Iterable, Sequence

# Each pair is (true, false), in lower case.
WORD_PAIRS = (("true", "false"), ("yes", "no"))
LETTER_PAIRS = (("t", "f"), ("y", "n"))
NUMBER_PAIRS = (("1", "0"), ("1.0", "0.0"))
_VALUES = {
    spelling: value
    for pair in (*WORD_PAIRS, *LETTER_PAIRS, *NUMBER_PAIRS)
    for spelling, value in zip(pair, (True, False), strict=True)
}


def parse_boolean(text: str) -> bool | None:
    """None if `text` is not a spelling of a boolean."""
    return _VALUES.get(text.strip().lower())


def are_booleans(values: Iterable[str], *, allow_numbers: bool = False) -> bool:
    """Whether `values` are one pair. A lone letter or number, such as `F`, is ambiguous."""
    distinct = {value.lower() for value in values}
    if distinct and any(distinct <= {*pair} for pair in WORD_PAIRS):
        return True
    pairs = (*LETTER_PAIRS, *NUMBER_PAIRS) if allow_numbers else LETTER_PAIRS
    return any(distinct == {*pair} for pair in pairs)


def select_boolean_labels(labels: Sequence[str]) -> list[str]:
    """The labels of a column that stand for true and false, also beside others such as `Unknown`.

    Letters count only among three labels at most, since longer alphabets also have `T` and `F`.
    """
    if are_booleans(labels, allow_numbers=True) or [*map(str.lower, labels)] in (["y"], ["t"]):
        return list(labels)
    for pair in (*WORD_PAIRS, *LETTER_PAIRS) if len(labels) <= 3 else WORD_PAIRS:
        selected = [label for label in labels if label.lower() in pair]
        if {label.lower() for label in selected} == set(pair):
            return selected
    return []
