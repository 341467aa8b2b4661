"""Where our files go, and how they are written so that a crash loses nothing."""

import itertools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from utils.errors import UserError

MAX_LIST_BYTES = 512 << 20  # five million paths
RUN_MARKER = ".yolov5-iou-run"  # a folder with this file holds results, and is read only when it is named
RETRY_SECONDS = 0.05, 0.1, 0.2, 0.4, 0.8  # a virus scanner holds a new file for a moment


class FileInUse(UserError):  # noqa: N818
    """Windows cannot replace or delete a file that another program has open."""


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
            folder.mkdir()
            (folder / RUN_MARKER).touch()  # not in a folder that existed: that may hold the user's own images
            break
        except FileExistsError:
            if exist_ok and folder.is_dir():
                break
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
        when_free(path, lambda: partial.replace(path))
    finally:
        partial.unlink(missing_ok=True)


def when_free(path: Path, change: Callable[[], object]) -> None:
    """Make a `change` to `path`, and try again for a short time while another program holds the file."""
    for seconds in *RETRY_SECONDS, 0:
        try:
            change()
            return
        except PermissionError:
            time.sleep(seconds)
    raise FileInUse(f"{path} is open in another program, or write-protected")


def remove_partial_files(folder: Path) -> None:
    """Delete what `replacing` left in `folder` when its process was killed."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise UserError(f"{path}: such a file may have at most {limit:,} bytes, and this has {size:,}")
            return file.readall() if size else b""  # a pipe or a device has no size, and may have no end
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
