"""Downloading a file, and unpacking an archive."""

import base64
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PureWindowsPath
from typing import IO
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
            with open_url(url, TIMEOUT_SECONDS) as response, replacing(path) as partial, partial.open("wb") as file:
                copy_response(response, file, title=path.name)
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


def copy_response(response: HTTPResponse, file: IO[bytes], *, max_bytes: float = float("inf"), title: str = "") -> None:
    """Copy the whole body into `file`, or raise one of `FETCH_ERRORS`. With a `title`, show a progress bar."""
    size = response.length  # None where the server does not say
    bar: tqdm[None] = progress(None, title, total=size, unit="B", unit_scale=True, **{} if title else {"disable": True})
    with bar:
        while max(size or 0, file.tell()) <= max_bytes and (chunk := response.read1(CHUNK_BYTES)):
            bar.update(file.write(chunk))
    if max(size or 0, file.tell()) > max_bytes:
        raise OSError(f"more than {max_bytes / 2**20:,.0f} MB are not fetched. Download the file first")
    if size is not None and file.tell() != size:
        raise ConnectionError(f"it ended after {file.tell():,} of {size:,} bytes")


def unpack(archive: Path, folder: Path) -> None:
    """Unpack a zip or tar file into `folder`. Its headers are checked before anything is written."""
    try:
        if tarfile.is_tarfile(archive):  # asked first: is_zipfile is true of a tar file that ends with a zip file
            with tarfile.open(archive) as tar:
                _check_entries(archive, ((member.name, member.size) for member in tar))
                tar.extractall(folder, filter="data")
        else:
            with zipfile.ZipFile(archive) as zipped:
                _check_entries(archive, ((item.filename, item.file_size) for item in zipped.infolist()))
                for item in zipped.infolist():
                    item.filename = item.filename.replace("\\", "/")  # as Windows PowerShell writes them
                    zipped.extract(item, folder)
    except tarfile.FilterError as error:
        raise UserError(f"{archive} is not unpacked: {error}") from None
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"{archive} is not a whole zip or tar file ({reason}). Delete it and try again") from None


def check_expansion(archive: Path, unpacked_bytes: int, packed_bytes: int) -> None:
    limit = max(FREE_BYTES, MAX_EXPANSION * packed_bytes)
    if unpacked_bytes > limit:
        raise UserError(f"{archive} unpacks to more than {limit:,} bytes, the limit for an archive of its size")


def _check_entries(archive: Path, entries: Iterable[tuple[str, int]]) -> None:
    unpacked, packed = 0, archive.stat().st_size
    for name, size in entries:
        unpacked += size + ENTRY_BYTES
        check_expansion(archive, unpacked, packed)
        path = PureWindowsPath(name)  # knows both separators, and drives
        if path.anchor or any(part == ".." or ":" in part for part in path.parts):
            raise UserError(f"{archive}: the entry {name!r:.100} would leave the folder")
