"""Finding files in folders, and finding them again under the names that other files give them."""

import os
import unicodedata
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def absolute(path: str | Path) -> str:
    """Links stay as they are: the labels of a linked image lie beside the link, not beside its target."""
    return os.path.abspath(path)  # noqa: PTH100


def without_suffix(path: str) -> str:
    return os.path.splitext(path)[0]  # noqa: PTH122  (strings, since Path objects would double the time of a scan)


def folder_of(path: str) -> str:
    """With its closing separator."""
    return path[: path.rfind(os.sep) + 1]


def name_of(path: str) -> str:
    return path[path.rfind(os.sep) + 1 :]


def common_folder(paths: Iterable[str]) -> str:
    """Empty for paths on different drives, where `commonpath` would raise."""
    return folder_of(os.path.commonprefix(list(paths)))  # noqa: RUF071


def is_wanted(name: str, suffixes: Collection[str]) -> bool:
    """Whether a file name has one of the `suffixes`, in any case, and is not hidden like macOS's `._1.jpg`."""
    return not name.startswith(".") and name[name.rfind(".") :].lower() in suffixes


def list_files(folder: str | Path, suffixes: Collection[str], *, recursive: bool = True) -> list[str]:
    """Sorted absolute paths. A broken link is listed, so that reading it reports it."""
    files = []
    visited = set()
    pending = deque([absolute(folder)])
    while pending:
        current = pending.popleft()
        if (real := os.path.realpath(current)) in visited:
            continue
        visited.add(real)
        with os.scandir(current) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if not entry.is_dir():
                    if is_wanted(entry.name, suffixes) and (entry.is_file() or not Path(entry).exists()):
                        files.append(entry.path)
                elif recursive and not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS:
                    # Links wait until the end, so a folder with two names is listed under its own.
                    (pending.append if entry.is_symlink() else pending.appendleft)(entry.path)
    return sorted(files)


class FileIndex:
    """Files by name. An exact match wins; then, as on Windows and macOS, case and accent encoding do not count."""

    def __init__(self, named_files: Iterable[tuple[str, str]]) -> None:
        self._exact = _grouped(named_files)

    def find(self, name: str) -> list[str]:
        return self._exact.get(name) or self._folded.get(_fold(name), [])

    def find_by_ending(self, name: str) -> list[str]:
        """As `find`; failing that, either name may have leading folders that the other lacks."""
        if files := self.find(name) or self._by_ending.get(_fold(name)):
            return files
        return next(filter(None, map(self._folded.get, _endings(_fold(name)))), [])

    @cached_property
    def _folded(self) -> dict[str, list[str]]:
        return _grouped((_fold(name), file) for name, files in self._exact.items() for file in files)

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        return _grouped((end, file) for name, files in self._folded.items() for end in _endings(name) for file in files)


def _grouped(named_files: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, file in named_files:
        groups[name].append(file)
    return dict(groups)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


def _endings(name: str) -> list[str]:
    """`a/b/c` gives `b/c` and `c`."""
    return [name[index + 1 :] for index, character in enumerate(name) if character == "/"]
