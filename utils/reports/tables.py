"""Tables in which users' text stays text: for the terminal, documents and spreadsheets."""

import csv
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tabulate import TableFormat, simple_separated_format, tabulate
from wcwidth import wcwidth

from utils.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@")


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """For the terminal. Floats get three decimals, and None is a dash."""
    return format_table([header, *rows], _cell, simple_separated_format("   "), headers=())


def format_table(
    rows: Sequence[Sequence[Any]],
    escape: Callable[[Any], str],
    style: str | TableFormat,
    headers: Sequence[str] = "firstrow",
) -> str:
    """In one of tabulate's styles. The first column is aligned left and the others right."""
    cells, sides = [list(map(escape, row)) for row in rows], ["left"] + ["right"] * (len(rows[0]) - 1)
    return tabulate(cells, headers, style, disable_numparse=True, colalign=sides)  # a class named 007 stays text


def spreadsheet_text(cell: str) -> str:
    """`cell` for a CSV file, after an apostrophe where a spreadsheet would take it for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r")) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In UTF-8. None is an empty cell."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        for row in chain([header], rows):
            writer.writerow([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row])


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:z.3f}" if isinstance(value, float) else str(value)
    # A line break or an escape code in a name is shown, not obeyed.
    return "".join(repr(letter)[1:-1] if unicodedata.category(letter) == "Cc" else letter for letter in text)


def text_width(text: str) -> int:
    """Terminal columns: none for a combining mark, two for a wide letter."""
    return sum(max(wcwidth(letter), 0) for letter in text)
