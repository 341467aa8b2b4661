"""What a command prints: messages on standard output; warnings and progress bars on standard error."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_silenced = ContextVar("silenced", default=False)


def say(message: str = "") -> None:
    if not _silenced.get():
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str) -> None:
    if not _silenced.get():
        tqdm.write(f"Warning: {message}", file=sys.stderr)


def progress(items: Iterable[Item] | None, description: str, **settings: Any) -> "tqdm[Item]":
    """A bar that vanishes when done, and is left out of logs that are no terminal."""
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
