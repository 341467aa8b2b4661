"""Sources on the network. Cameras take passwords before the host, in the path and in the query: none is ever shown."""

import io
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from utils.downloads import FETCH_ERRORS, copy_response, failure_reason, open_url
from utils.errors import UserError

SCHEMES = ("http", "https", "rtsp", "rtsps", "rtmp", "rtmps")
TIMEOUT_SECONDS = 15  # to connect, and between two reads
LIVE_SECONDS = 10  # a download of unknown length that lasts longer is a live stream

_PARTS = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]+)://(?:[^/?#]*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.I | re.S
)


class LiveSourceError(UserError):
    """The URL has a file's name, but it is a live stream."""


def is_url(text: str) -> bool:
    """Whether `text` is a URL. One that we do not read is refused."""
    parts = _PARTS.match(text)
    if parts and parts["scheme"].lower() not in SCHEMES:
        raise UserError(f"{parts['scheme']}:// sources are not read. These are: {', '.join(SCHEMES)}")
    return bool(parts)


def public_part(url: str) -> str:
    """The scheme and the host. A later @ may end a password that holds a slash; then the host is left out too."""
    parts = _PARTS.match(url)
    assert parts
    is_plain = (
        re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", parts["host"]) and "@" not in parts["path"] + parts["query"]
    )
    return f"{parts['scheme']}://{parts['host'] if is_plain else '...'}"


def file_name(url: str) -> str:
    """The last part of an HTTP URL's path, where that is a plain name, not a list of parameters; otherwise empty."""
    parts = _PARTS.match(url)
    assert parts
    name = PurePosixPath(unquote(parts["path"])).name
    return name if parts["scheme"].lower().startswith("http") and not re.search(r"[=&;@]", name) else ""


@contextmanager
def fetched(url: str, shown: str, max_bytes: int) -> Iterator[Path]:
    """A temporary copy of the file at `url`. Errors, also those of reading the copy, call it `shown`."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "download")
        try:
            _copy(url, path, max_bytes)
            yield path
        except UserError as error:
            raise type(error)(str(error).replace(str(path), shown)) from None


def _copy(url: str, path: Path, max_bytes: int) -> None:
    try:
        with open_url(url, TIMEOUT_SECONDS) as response:
            is_motion_jpeg = response.headers.get_content_type() == "multipart/x-mixed-replace"
            seconds = 0 if is_motion_jpeg else LIVE_SECONDS if response.length is None else float("inf")
            with _Download(path, seconds) as file:
                copy_response(response, file, max_bytes=max_bytes)
    except FETCH_ERRORS as error:
        raise UserError(f"{path}: could not be fetched: {failure_reason(error)}") from None


class _Download(io.BufferedWriter):
    """A file that takes data for so many `seconds`. A source that still sends after that is live."""

    def __init__(self, path: Path, seconds: float) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._path, self._deadline = path, time.monotonic() + seconds

    def write(self, data: Any, /) -> int:
        if time.monotonic() >= self._deadline:
            raise LiveSourceError(f"{self._path}: this is a live stream, not a file. detect.py reads it")
        return super().write(data)
