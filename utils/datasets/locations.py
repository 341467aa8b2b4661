"""Where the paths in a dataset YAML lead."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from utils.datasets.faults import MissingError
from utils.files import datasets_folder, user_path
from utils.media.listing import absolute


class Locator:
    """All of a description's relative paths start from one root, so that two copies of a dataset are never mixed.

    `home` is where a download or a generated dataset goes. It is always in the datasets folder: a description from
    elsewhere must not choose where files are written.
    """

    def __init__(self, file: Path, root: str, entries: Sequence[str], *, urls: Sequence[str], generated: bool) -> None:
        self.file = file
        typed = as_path(root)
        # v6.1's descriptions say `../datasets/NAME` for what we keep as NAME in the datasets folder.
        below = () if typed.anchor else _without_parents(typed).parts
        name = below[1:] if below[:1] == ("datasets",) else below
        unnamed = f"{file.stem}-{short_digest(urls)}" if urls else file.stem  # most descriptions are called data.yaml
        self.home = Path(absolute(datasets_folder().joinpath(*name or [unnamed])))
        roots = [] if generated else [base / typed for base in (file.parent, Path.cwd(), datasets_folder())]
        if name or urls or generated:
            roots.append(self.home)
        relative = [entry for entry in entries if not as_path(entry).is_absolute()]
        self.roots = [root for root in roots if any(find_below(root, entry) for entry in relative)][:1] or roots

    def find(self, entry: str) -> Path | None:
        return find_below(self.roots[0], entry)

    def require(self, entry: str) -> Path:
        if path := self.find(entry):
            return path
        tried = dict.fromkeys(path for root in self.roots for path in _candidates(root, entry))
        raise MissingError(f"{self.file}: '{entry}' was not found. Tried:" + "".join(f"\n    {path}" for path in tried))


def short_digest(urls: Sequence[str]) -> str:
    return hashlib.sha256(ascii(list(urls)).encode()).hexdigest()[:8]


def as_path(typed: str) -> Path:
    """A path as it was typed on any system."""
    return user_path(typed.replace("\\", "/"))


def find_below(root: Path, entry: str) -> Path | None:
    return next(filter(_exists, _candidates(root, entry)), None)


def _candidates(root: Path, entry: str) -> list[Path]:
    """Roboflow writes `../train/images` for a folder beside the YAML."""
    path = as_path(entry)
    return [Path(absolute(root / option)) for option in (path, _without_parents(path))]


def _without_parents(path: Path) -> Path:
    parts = Path(os.path.normpath(path)).parts
    return Path(*parts[parts.count("..") :])


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (Path's raises for a name that is too long, or a closed folder)
