"""Where the paths in a dataset YAML lead. Every possible place is tried, and two that both exist are refused."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from utils.datasets.faults import MissingError
from utils.errors import UserError
from utils.files import datasets_folder, read_bytes, user_path
from utils.media.listing import absolute
from utils.yaml_file import MAX_BYTES


class Locator:
    """All of a description's relative paths start from one root, so that two copies of a dataset are never mixed.

    `home` is where a download or a generated dataset goes. It is always in the datasets folder: a description from
    elsewhere must not choose where files are written.
    """

    def __init__(
        self, file: Path, root: str, entries: Sequence[str], *, urls: Sequence[str], generated: bool, roboflow: bool
    ) -> None:
        self.file, self._entries, self._roboflow = file, entries, roboflow
        self._root = typed = as_path(root)
        # v6.1's descriptions say `../datasets/NAME` for what we keep as NAME in the datasets folder.
        below = () if typed.anchor else _without_parents(typed).parts
        name = below[1:] if below[:1] == ("datasets",) else below
        unnamed = f"{file.stem}-{short_digest(urls)}" if urls else file.stem  # most descriptions are called data.yaml
        self.home = Path(absolute(datasets_folder().joinpath(*name or [unnamed])))
        self.bases = [file.parent, *([Path.cwd()] if self._belongs_to_working_directory() else [])]
        roots = [] if generated else [base / typed for base in (*self.bases, datasets_folder())]
        if name or urls or generated:
            roots.append(self.home)

        relative = [entry for entry in entries if not as_path(entry).is_absolute()]
        found: dict[str, Path] = {}  # the roots, by the first path that each holds
        for option in roots:
            if path := next(filter(None, (self._find_from(option, entry) for entry in relative)), None):
                found.setdefault(str(path), option)
        own = [path for path in found if not (urls and Path(path).is_relative_to(self.home))]  # before a download
        self.roots = [found[self.choose(f"{file}: the data", own or found)]] if found else roots

    def find(self, entry: str) -> Path | None:
        return self._find_from(self.roots[0], entry)

    def require(self, entry: str) -> Path:
        if path := self.find(entry):
            return path
        if not any(map(self.find, self._entries)) or PureWindowsPath(entry).anchor:  # absolute on any system
            moved = {other: self._find_moved(other) for other in self._entries if not self.find(other)}
            if moved[entry]:  # every split names the same example, which makes one message
                entry, path = next(pair for pair in moved.items() if pair[1])
                assert path
                near = path.is_relative_to(self.file.parent)
                example = path.relative_to(self.file.parent).as_posix() if near else path
                raise MissingError(
                    f"{self.file}: '{entry}' was not found, but {path} exists. If you mean that one, "
                    + ("remove 'path' and " if self._root.parts else "")
                    + f"write the paths like this: {example}"
                )
        tried = dict.fromkeys(path for root in self.roots for path in candidates(root, entry))
        hint = " For a share of train, write 0.2 or 20%." if entry.replace(".", "", 1).isdigit() else ""
        raise MissingError(
            f"{self.file}: '{entry}' was not found.{hint} Tried:" + "".join(f"\n    {path}" for path in tried)
        )

    def choose(self, subject: str, paths: Iterable[str]) -> str:
        """The one of these existing paths that is meant. One in the YAML's folder goes before those outside."""
        paths = list(paths)
        if len(paths) > 1:
            near = [path for path in paths if Path(path).is_relative_to(self.file.parent)]
            _refuse_several(subject, paths := near or paths)
        return paths[0]

    def _find_from(self, root: Path, entry: str) -> Path | None:
        """Roboflow writes `../train/images` for a folder beside the YAML, so the one above may be an older export."""
        literal, beside = candidates(root, entry)
        if literal == beside or not _exists(literal):
            return beside if _exists(beside) else None
        above = Path(absolute(root.joinpath(*(part for part in as_path(entry).parts if part == ".."))))
        if self._is_claimed(above, entry) or (self._roboflow and self._is_export_apart(root, above, entry)):
            return beside if _exists(beside) else None
        if beside != Path(absolute(root)) and _exists(beside):
            _refuse_several(f"{self.file}: '{entry}'", [str(literal), str(beside)])
        return literal

    def _is_export_apart(self, root: Path, above: Path, entry: str) -> bool:
        """Whether a Roboflow export has folders of its own, or the folder above it has its own YAML."""
        has_folders = any(_exists(candidates(root, other)[1]) for other in self._entries)
        return has_folders or self._is_claimed(above, _downward(entry))

    def _belongs_to_working_directory(self) -> bool:
        """v6.1's paths start from the clone's root. Any other working directory may be another dataset's folder."""
        here = Path.cwd()
        if (here / "train.py").is_file() and (here / "models").is_dir():
            return True
        if all((self._root / as_path(entry)).parts[:2] == ("..", "datasets") for entry in self._entries):
            return True
        spellings = {*self._entries, *map(_downward, self._entries)}
        return self.file.is_relative_to(here) and not any(self._is_claimed(here, entry) for entry in spellings)

    def _is_claimed(self, folder: Path, entry: str) -> bool:
        """Whether `folder` has a YAML of its own with this path in it."""
        for other in (*folder.glob("*.yaml"), *folder.glob("*.yml")):
            with suppress(UserError):
                if other.parent != self.file.parent and os.fsencode(entry) in read_bytes(other, MAX_BYTES):
                    return True
        return False

    def _find_moved(self, entry: str) -> Path | None:
        path = _without_parents(self._root / as_path(entry))
        return find_ending(path, [self.file.parent]) or next(filter(_exists, candidates(Path(), str(path))), None)


def find_ending(path: Path, folders: Sequence[Path]) -> Path | None:
    """Where the longest ending of `path` exists, as for a path that was written on another machine."""
    parts = path.relative_to(path.anchor).parts
    options = (folder.joinpath(*parts[start:]) for start in range(len(parts)) for folder in folders)
    return next(filter(_exists, options), None)


def short_digest(urls: Sequence[str]) -> str:
    return hashlib.sha256(ascii(list(urls)).encode()).hexdigest()[:8]


def as_path(typed: str) -> Path:
    """A path as it was typed on any system."""
    return user_path(typed.replace("\\", "/"))


def candidates(root: Path, entry: str) -> list[Path]:
    """The path as written, and without its leading `..`."""
    path = as_path(entry)
    return [Path(absolute(root / option)) for option in (path, _without_parents(path))]


def _refuse_several(subject: str, paths: Sequence[str]) -> None:
    if len(distinct := list({os.path.realpath(path): path for path in paths}.values())) > 1:
        raise UserError(f"{subject} could be {' or '.join(distinct)}. Write the absolute path of the one that you mean")


def _without_parents(path: Path) -> Path:
    parts = Path(os.path.normpath(path)).parts
    return Path(*parts[parts.count("..") :])


def _downward(entry: str) -> str:
    return _without_parents(as_path(entry)).as_posix()


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (Path's raises for a name that is too long, or a closed folder)
