"""Tables for the terminal, and users' text in tables for spreadsheets."""

import unicodedata
from collections.abc import Iterable, Sequence

_FORMULA_STARTS = ("=", "+", "-", "@")


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is aligned left and the others right. Floats get three decimals, and None is a dash."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(text_width, column)) for column in zip(*lines, strict=True)]

    def aligned(cell: str, column: int) -> str:
        padding = " " * (widths[column] - text_width(cell))
        return padding + cell if column else cell + padding

    return "\n".join("   ".join(map(aligned, line, range(len(line)))).rstrip() for line in lines)


def spreadsheet_text(cell: str) -> str:
    """`cell` for a CSV file, after an apostrophe where a spreadsheet would take it for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r")) else cell


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    # A line break or an escape code in a name is shown, not obeyed.
    return "".join(repr(letter)[1:-1] if unicodedata.category(letter) == "Cc" else letter for letter in text)


def text_width(text: str) -> int:
    """Terminal columns: none for a combining mark, two for a wide letter."""
    visible = [letter for letter in text if unicodedata.category(letter) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in visible)
