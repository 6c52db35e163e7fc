"""Terminal output of digests and tables.

User text is never interpreted as markup or escape codes.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any, Literal

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from heldout.connection import Json

MAX_WORD_LENGTH, MAX_LINE_LENGTH, COLUMN_GAP, UNLIMITED_WIDTH = 30, 60, 2, 10_000


def show_run(digest: Json, with_studies: bool = True) -> None:
    """Print the details first, so that the summary stays visible in a terminal."""
    if with_studies:
        for entry in digest["data"]["entries"]:
            print_message(f"Note: {entry['text']}")
            if entry["spec"]:
                print_message(f"Suggested spec: {json.dumps(entry['spec'], ensure_ascii=False)}")
        verdict_texts = {statement["text"] for statement in digest["verdict"]}
        for study in digest["studies"]:
            _show_section(study, [text for text in study["texts"] if text not in verdict_texts])
    if digest["test"]["done"]:
        _show_section(digest["test"], [])
    _show_summary(digest)


def _show_summary(digest: Json) -> None:
    """Print the verdict and the report's outline on one screen."""
    print_message(f"\n{digest['title']}", "bold")
    print_message(digest["about"])
    print_message("\nVerdict", "bold underline")
    lead_topic = "test" if digest["test"]["done"] else "best"
    styles = {"warning": "bold yellow", lead_topic: "bold"}
    for statement in digest["verdict"]:
        print_message(statement["text"], styles.get(statement["topic"], ""))
    print_message("")
    for section in digest["outline"]:
        headline = _replace_unprintable(section["headline"])
        Console().print(Text.assemble((f"{section['title']}: ", "bold"), headline), soft_wrap=True)
        if section["id"] == "ranking":
            show_grid(section["tables"][0])


def _show_section(section: Json, texts: list[str]) -> None:
    print_message(
        f"\n{section['title']}{'' if section['done'] else ' (not done)'}", "bold underline"
    )
    for index, grid in enumerate(section["tables"]):
        if grid["title"]:
            print_message(("\n" if index else "") + grid["title"], "italic")
        show_grid(grid)
    for text in *texts, *(f"Note: {note}" for note in section["notes"]):
        print_message(text)


def show_grid(grid: Json) -> None:
    body = [
        ["\n".join(filter(None, [cell["text"], cell["interval"]])) for cell in row]
        for row in grid["rows"]
    ]
    _print_table(grid["headers"], body, grid["numeric"], grid["best"])
    if grid["rows_left_out"]:
        print_message(f"The rest of this table is in {grid['file']}.")


def show_rows(rows: Sequence[Json]) -> None:
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    numeric_mask = [not any(isinstance(row[name], str) for row in rows) for name in columns]
    _print_table(
        columns, [[_format_cell(row[name]) for name in columns] for row in rows], numeric_mask
    )


def show_json(value: Any) -> None:
    # Escaping to ASCII also neutralizes control characters.
    print(json.dumps(value, indent=2))


def show_file(content: bytes) -> None:
    """Write `content` unchanged to a pipe, or without control characters to a terminal."""
    if sys.stdout.isatty():
        print(_replace_unprintable(content.decode().replace("\r\n", "\n")), end="")
    else:
        sys.stdout.buffer.write(content)


def print_message(text: str, style: str = "", error: bool = False) -> None:
    Console(stderr=error).print(Text(_replace_unprintable(text), style), soft_wrap=True)


def print_warnings(messages: Sequence[str]) -> None:
    for message in messages:
        print_message(f"Warning: {message}", error=True)


def _print_table(
    headers: list[str],
    body: list[list[str]],
    numeric_mask: list[bool],
    best_index: int | None = None,
) -> None:
    headers = [*map(_replace_unprintable, headers)]
    body = [[*map(_replace_unprintable, row)] for row in body]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, pad_edge=False)
    for header, is_number, width in zip(
        headers, numeric_mask, _compute_column_widths(headers, body), strict=True
    ):
        alignment: Literal["left", "right"] = "right" if is_number else "left"
        table.add_column(Text(header), justify=alignment, overflow="fold", width=width)
    for index, row in enumerate(body):
        best_marker = [] if best_index is None else ["*" if index == best_index else ""]
        table.add_row(
            *map(Text, [*row, *best_marker]), style="bold" if index == best_index else None
        )
    Console(width=UNLIMITED_WIDTH).print(table)


def _compute_column_widths(headers: list[str], body: list[list[str]]) -> list[int]:
    """Shrink the widest columns until the table fits. Rich's layout would split numbers and ids."""
    widths, min_widths = [], []
    for header, *cells in zip(headers, *body, strict=True):
        words = " ".join([header, *cells]).split()
        min_widths.append(min(max(map(cell_len, words), default=1), MAX_WORD_LENGTH))
        lines = "\n".join(cells).split("\n")
        widths.append(max(min_widths[-1], min(max(map(cell_len, lines)), MAX_LINE_LENGTH)))
    for _ in range(sum(widths) + COLUMN_GAP * len(widths) + 1 - Console().width):
        if shrinkable_indices := [
            index for index, min_width in enumerate(min_widths) if widths[index] > min_width
        ]:
            widths[max(shrinkable_indices, key=widths.__getitem__)] -= 1
    return widths


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _replace_unprintable(text: str) -> str:
    # The terminal would otherwise execute escape sequences in a label.
    return "".join(
        character if character.isprintable() or character == "\n" else " " for character in text
    )
