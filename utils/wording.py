"""Counts and lists in messages."""

from collections.abc import Iterable, Sequence

LINES_SHOWN = 20


def counted(count: int, noun: str) -> str:
    """As in "1 image", "1,200 images", "3 classes", "2 batches" and "2 epochs"."""
    ending = "" if count == 1 else "es" if noun.endswith(("s", "x", "tch")) else "s"
    return f"{count:,} {noun}{ending}"


def join_words(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def listed(lines: Iterable[str], limit: int = LINES_SHOWN) -> str:
    """The first lines, indented, and a count of the rest."""
    lines = list(lines)
    rest = [f"... and {len(lines) - limit:,} more"] if len(lines) > limit else []
    text = "\n".join(f"  {line}" for line in lines[:limit] + rest)
    return text.encode(errors="backslashreplace").decode()  # a file name from an old archive need not be UTF-8
