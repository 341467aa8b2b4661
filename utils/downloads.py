"""Fetching a named file, and unpacking an archive, so that a failure leaves nothing half done."""

import base64
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock
from tqdm import tqdm

from utils.console import progress, say
from utils.errors import UserError
from utils.files import replacing

TIMEOUT_SECONDS = 30  # of silence from the server
CHUNK_BYTES = 1 << 16
FETCH_ERRORS = (OSError, HTTPException, ValueError)

MAX_EXPANSION = 100  # unpacked bytes for each byte of an archive; XML annotations reach about 30
FREE_BYTES = 64 << 20  # what any archive may hold, however small
ENTRY_BYTES = 1 << 10  # counted for each entry besides its content, so that empty ones are limited too

OFFLINE_EXAMPLE = "python train.py --data shapes.yaml --cfg yolov5n.yaml --weights ''"

_SECRETS = re.compile(r"(?<=://)[^?]*(?=@)|(?<=\?).+")  # a password before the host, and a key in the query


def download(url: str, path: Path) -> None:
    """Fetch `url` to `path`, unless that exists. Of several processes that ask at once, one fetches and all wait."""
    if not url.lower().startswith(("http://", "https://")):
        raise UserError(f"Only http and https URLs are followed, not {url!r:.100}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        shown = _SECRETS.sub("...", url)
        say(f"Downloading {shown} to {path}")
        try:
            with replacing(path) as partial_path, partial_path.open("wb") as file:
                _fetch(url, file)
        except FETCH_ERRORS as error:
            raise UserError(
                f"Could not download {shown} ({failure_reason(error)}). Fetch it another way and put it at {path}. "
                f"This example needs no network: {OFFLINE_EXAMPLE}"
            ) from None


def open_url(url: str, timeout: float) -> HTTPResponse:
    """Request an HTTP URL as people type it. A user and a password in it do not follow a redirection."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    safe = "%/:?=&@!$'()*+,;~"
    asked = request.Request(
        parts._replace(netloc=host, path=quote(parts.path, safe), query=quote(parts.query, safe)).geturl()
    )
    if user:
        asked.add_unredirected_header("Authorization", "Basic " + base64.b64encode(unquote(user).encode()).decode())
    opener = request.OpenerDirector()  # urlopen would follow a redirection to ftp too
    for handler in (
        request.ProxyHandler,
        request.HTTPHandler,
        request.HTTPSHandler,
        request.HTTPRedirectHandler,
        request.HTTPErrorProcessor,
        request.HTTPDefaultErrorHandler,
        request.UnknownHandler,
    ):
        opener.add_handler(handler())
    return opener.open(asked, timeout=timeout)


def failure_reason(error: Exception) -> str:
    """Why one of `FETCH_ERRORS` happened, without the words of those that may quote the URL."""
    if isinstance(error, HTTPError):
        return f"the server answered with status {error.code}"
    if not isinstance(error, OSError):
        return type(error).__name__
    cause = error.reason if isinstance(error, URLError) else error
    return getattr(cause, "strerror", None) or str(cause)


def _fetch(url: str, file: IO[bytes]) -> None:
    with open_url(url, TIMEOUT_SECONDS) as response:
        size = response.length  # None where the server does not say
        bar: tqdm[None] = progress(None, Path(urlsplit(url).path).name, total=size, unit="B", unit_scale=True)
        with bar:
            while chunk := response.read(CHUNK_BYTES):
                bar.update(file.write(chunk))
    if size is not None and file.tell() != size:
        raise ConnectionError(f"it ended after {file.tell():,} of {size:,} bytes")


class _Entry(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a folder


def unpack(archive: Path, folder: Path) -> None:
    """Unpack a zip or tar file into `folder`. Nothing appears until all of it is read, and existing files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder) as staging:
        try:
            _check_entries(archive)
            _extract(archive, Path(staging))
        except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError) as error:
            reason = str(error).partition("\n")[0].rstrip(":")
            raise UserError(f"{archive} is no whole zip or tar file ({reason}). Delete it and try again") from None
        _merge(Path(staging), folder)


def check_expansion(archive: Path, unpacked_bytes: int, packed_bytes: int) -> None:
    limit = max(FREE_BYTES, MAX_EXPANSION * packed_bytes)
    if unpacked_bytes > limit:
        raise UserError(f"{archive} unpacks to more than {limit:,} bytes, the limit for an archive of its size")


def _check_entries(archive: Path) -> None:
    """From the headers alone, so that a refusal comes before anything is written."""
    unpacked, packed = 0, archive.stat().st_size
    for entry in _entries(archive):
        unpacked += entry.size + ENTRY_BYTES
        check_expansion(archive, unpacked, packed)
        _parts(entry, archive)


def _parts(entry: _Entry, archive: Path) -> tuple[str, ...]:
    name = PureWindowsPath(entry.name)  # knows both separators, and drives
    if name.anchor or any(part == ".." or ":" in part for part in name.parts):
        raise UserError(f"{archive}: the entry {entry.name!r:.100} would leave the folder")
    return name.parts


def _extract(archive: Path, folder: Path) -> None:
    for entry in _entries(archive):
        target = folder.joinpath(*_parts(entry, archive))
        (target.parent if entry.open else target).mkdir(parents=True, exist_ok=True)
        if entry.open and (content := entry.open()):  # both libraries stop reading at the declared size
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)


def _entries(archive: Path) -> Iterator[_Entry]:
    # Not zipfile.is_zipfile, which is also true of a tar file whose last member is a zip file.
    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for item in zipped.infolist():
                yield _Entry(item.filename, item.file_size, None if item.is_dir() else partial(zipped.open, item))
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if not (member.isfile() or member.isdir()):
                raise UserError(f"{archive}: the entry {member.name!r:.100} is a link or a device, not a file")
            yield _Entry(member.name, member.size, partial(tar.extractfile, member) if member.isfile() else None)


def _merge(source: Path, folder: Path) -> None:
    for item in source.iterdir():
        target = folder / item.name
        if item.is_dir() and target.is_dir():
            _merge(item, target)
        elif not target.exists() and not target.is_symlink():
            shutil.move(item, target)
