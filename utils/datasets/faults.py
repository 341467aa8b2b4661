"""Gathering what is wrong with a dataset, so that one message lists it all."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from utils.errors import UserError

FAULTS_SHOWN = 20


class MissingError(UserError):
    """A split's folder, images or labels are not there. That is no fault in a split that a command can do without."""


@dataclass
class Faults:
    """Lines of `path:line: what is wrong`."""

    of_images: list[str] = field(default_factory=list)  # each keeps one image out; --skip-bad accepts that
    fatal: list[str] = field(default_factory=list)

    def settle(self, description: Path, skip_bad: bool) -> list[str]:
        """Raise, unless every fault may be skipped; then return them. A file that splits share is named once."""
        faults = list(dict.fromkeys(self.fatal + self.of_images))
        if self.fatal or (faults and not skip_bad):
            advice = "" if self.fatal else "\nMend the files, or pass --skip-bad to go on without those images."
            raise UserError(f"{description} has {counted(len(faults), 'fault')}:\n{listed(faults)}{advice}")
        return faults


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(lines: Iterable[str], limit: int = FAULTS_SHOWN) -> str:
    """The first lines, indented, and a count of the rest."""
    lines = list(lines)
    rest = [f"... and {len(lines) - limit:,} more"] if len(lines) > limit else []
    text = "\n".join(f"  {line}" for line in lines[:limit] + rest)
    return text.encode(errors="backslashreplace").decode()  # a file name from an old archive need not be UTF-8


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise UserError(f"{path}: such a file may have at most {limit:,} bytes, and this has {size:,}")
            return file.read(size)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def read_lines(path: str | Path, limit: int) -> list[str]:
    """The stripped lines of a UTF-8 file."""
    try:
        text = read_bytes(path, limit).decode("utf-8")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8")
    # Joining files that were saved on Windows leaves byte-order marks in the middle too.
    return [line.strip() for line in text.replace("\ufeff", "").splitlines()]
