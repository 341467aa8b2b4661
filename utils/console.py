"""What a command prints: messages on standard output; warnings and progress bars on standard error."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_silenced = ContextVar("silenced", default=False)


def say(message: str = "") -> None:
    if not _silenced.get():
        write(message, sys.stdout)


def warn(message: str) -> None:
    if not _silenced.get():
        write(f"Warning: {message}", sys.stderr)


def write(message: str, stream: TextIO | None) -> None:
    """Print a line above any progress bar. A closed stream, as after `| head`, does not end the work."""
    if stream is None or stream.closed:
        return
    try:
        tqdm.write(message, stream)
        stream.flush()
    except OSError:  # later flushes, by tqdm, by a fork or at exit, would fail as well
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


def progress(items: Iterable[Item] | None, description: str, **settings: Any) -> "tqdm[Item]":
    """A bar that vanishes when done, and is left out of logs that are not a terminal."""
    settings = {"leave": False, "dynamic_ncols": True, "disable": _silenced.get() or None} | settings
    bar: tqdm[Any] = tqdm(items, description, **settings)
    return bar


@contextmanager
def silence(silent: bool = True) -> Iterator[None]:
    """Mute this module: for the runs of a study, and for every rank but the first."""
    token = _silenced.set(silent or _silenced.get())
    try:
        yield
    finally:
        _silenced.reset(token)
