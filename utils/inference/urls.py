"""Sources on the network. Cameras take passwords before the host, in the path and in the query: none is ever shown."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from utils.errors import UserError

SCHEMES = ("http", "https", "rtsp", "rtsps", "rtmp", "rtmps")
TIMEOUT_SECONDS = 15  # to connect, and between two reads

_PARTS = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]+)://(?:[^/?#]*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.I | re.S
)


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
    """The last part of an HTTP URL's path, where that is a plain name and no list of parameters; otherwise empty."""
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
            raise UserError(str(error).replace(str(path), shown)) from None


def _copy(url: str, path: Path, max_bytes: int) -> None:
    too_large = UserError(f"{path}: more than {max_bytes >> 20:,} MB are not fetched. Download the file first")
    try:
        with urlopen(_request(url), timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
            if (response.length or 0) > max_bytes:
                raise too_large
            while chunk := response.read(1 << 20):
                file.write(chunk)
                if file.tell() > max_bytes:
                    raise too_large
            if response.length:  # what is left of the length that the server announced
                raise UserError(f"{path}: the download broke off")
    except HTTPError as error:
        raise UserError(f"{path}: the server answered with status {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:  # their own words may quote the URL
        cause = getattr(error, "reason", error)
        words = getattr(cause, "strerror", None) or type(cause).__name__
        raise UserError(f"{path}: could not be fetched ({words})") from None


def _request(url: str) -> Request:
    """urllib takes a user and a password only as a header. This one does not follow a redirection."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    safe = "%/:?=&@!$'()*+,;~"
    request = Request(
        parts._replace(netloc=host, path=quote(parts.path, safe), query=quote(parts.query, safe)).geturl()
    )
    if user:
        request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(unquote(user).encode()).decode())
    return request
