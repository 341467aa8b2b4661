"""Where our files go, and how they are written so that a crash loses nothing."""

import itertools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from utils.errors import UserError

MAX_LIST_BYTES = 512 << 20  # five million paths


def user_path(name: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for a file such as `~draft.jpg`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder() -> Path:
    """Holds what can be fetched or made again: stock weights, datasets, decoded images."""
    return Path(os.environ.get("YOLOV5_IOU_CACHE") or user_cache_path("yolov5-iou", appauthor=False))


def datasets_folder() -> Path:
    return Path(os.environ.get("YOLOv5_DATASETS_DIR") or cache_folder() / "datasets")  # noqa: SIM112


def new_run_folder(project: Path, name: str, exist_ok: bool = False) -> Path:
    """Create `project/name`, or else the first free one of name2, name3, ... Safe against a run started at once."""
    for number in itertools.count(1):
        folder = project / (name if number == 1 else f"{name}{number}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.mkdir(exist_ok=exist_ok)
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Keep other processes of ours out of `folder`. The system releases the lock however this one ends."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is working in {folder}") from None
    with lock:
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is whole and on disk. On failure `path` stays as it was."""
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what `replacing` left in `folder` when its process was killed."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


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
