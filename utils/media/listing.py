"""Finding files in folders, and finding them again under the names that other files give them."""

import os
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from utils.files import RUN_MARKER
from utils.wording import counted

HEIC_SUFFIXES = (".heic", ".heif")

_DEFAULT_PROJECTS = {"train", "val", "detect", "evolve", "compare", "simulate", "hub"}  # in a folder named runs
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def absolute(path: str | Path) -> str:
    """Links stay as they are: the labels of a linked image lie beside the link, not beside its target."""
    return os.path.abspath(path)  # noqa: PTH100


def without_suffix(path: str) -> str:
    """These helpers work on strings, since Path objects would double the time of a scan."""
    dot = path.rfind(".")
    return path[:dot] if dot > path.rfind(os.sep) + 1 else path


def folder_of(path: str) -> str:
    """With its closing separator."""
    return path[: path.rfind(os.sep) + 1]


def name_of(path: str) -> str:
    return path[path.rfind(os.sep) + 1 :]


def common_folder(paths: Iterable[str]) -> str:
    """With its closing separator. Empty for no paths, and for paths on different drives."""
    try:
        return os.path.commonpath(list(set(map(folder_of, paths)))).rstrip(os.sep) + os.sep
    except ValueError:
        return ""


def is_wanted(name: str, suffixes: Collection[str]) -> bool:
    """Whether a file name has one of the `suffixes`, in any case, and is not hidden like macOS's `._1.jpg`."""
    return not name.startswith(".") and name[name.rfind(".") :].lower() in suffixes


class Skipped(Counter[str]):
    """How many files and folders a listing left out, by kind. As text: "2 .dng files, 1 run folder"."""

    @classmethod
    def total_of(cls, counts: Iterable["Skipped"]) -> "Skipped":
        return cls(sum(counts, Counter()))

    def add(self, name: str) -> None:
        suffix = name[len(without_suffix(name)) :].lower()
        self["hidden file" if name.startswith(".") else f"{suffix or 'other'} file"] += 1

    def __str__(self) -> str:
        has_heic = any(self[f"{suffix} file"] for suffix in HEIC_SUFFIXES)
        advice = ". To read HEIC, run in the clone: pip install '.[heic]'" if has_heic else ""
        return ", ".join(counted(count, kind) for kind, count in self.most_common()) + advice


def list_files(
    folder: str | Path, suffixes: Collection[str], *, recursive: bool = True, skipped: Skipped | None = None
) -> list[str]:
    """Sorted absolute paths. All else is counted in `skipped`. A broken link is listed, so that reading reports it.

    Run folders below `folder` are left out, or a command would read the pictures that an earlier one drew.
    """
    skipped = Skipped() if skipped is None else skipped
    files = []
    visited = set()
    pending = deque([top := absolute(folder)])
    while pending:
        current = pending.popleft()
        if (real := os.path.realpath(current)) in visited:
            continue
        visited.add(real)
        if current != top and is_run_folder(Path(current)):
            skipped["run folder"] += 1
            continue
        with os.scandir(current) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if not entry.is_dir():
                    if is_wanted(entry.name, suffixes) and (entry.is_file() or not Path(entry).exists()):
                        files.append(entry.path)
                    else:
                        skipped.add(entry.name)
                elif entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                    skipped["hidden folder"] += 1
                elif recursive:  # links wait until the end, so a folder with two names is listed under its own
                    (pending.append if entry.is_symlink() else pending.appendleft)(entry.path)
    return sorted(files)


def is_run_folder(folder: Path) -> bool:
    """Runs of YOLOv5 itself have no marker, and are known by their place or their opt.yaml."""
    in_default_place = folder.parent.name == "runs" and folder.name in _DEFAULT_PROJECTS
    return in_default_place or (folder / RUN_MARKER).exists() or (folder / "opt.yaml").exists()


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
