"""Reading `--source`: what each source is, how messages call it, and the name that its results get."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Literal

from utils.datasets.images import IMAGE_SUFFIXES
from utils.datasets.listing import absolute, list_files
from utils.errors import UserError
from utils.inference.names import safe_name, unique_names, unique_stems
from utils.inference.urls import file_name, is_url, public_part

VIDEO_SUFFIXES = (".asf", ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv")
_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)

Kind = Literal["image", "video", "stream"]


@dataclass(frozen=True)
class Source:
    kind: Kind
    location: Path | str | int = field(repr=False)  # a file, a URL with its secrets, or a camera's number
    shown: str  # for messages and tables
    name: PurePath  # of its picture or video in the run's folder
    stem: str = ""  # that its labels and crops are named by; it may hold folders


def find_sources(entries: Sequence[str]) -> list[Source]:
    """Each source once, with names that no two share: files keep their places below their common folder."""
    found = [pair for entry in entries for pair in _expand(entry)]
    try:
        root = os.path.commonpath([folder for _, folder in found if folder] or [os.curdir])
    except ValueError:
        raise UserError("The sources lie on different drives. Give each drive its own run") from None
    sources = {}
    for location, _ in found:
        source = _describe(location, root)
        sources[_absolute(location) if isinstance(location, Path) else location] = source
    return _name_apart(list(sources.values()))


def _name_apart(sources: Sequence[Source]) -> list[Source]:
    names = unique_names(source.name for source in sources)
    stems = unique_stems(names, [name for name, source in zip(names, sources, strict=True) if source.kind != "image"])
    outputs = unique_names(
        name if source.kind == "image" or name.suffix.lower() == ".mp4" else PurePath(f"{stem}.mp4")
        for source, name, stem in zip(sources, names, stems, strict=True)
    )
    return [replace(source, name=name, stem=stem) for source, name, stem in zip(sources, outputs, stems, strict=True)]


def _expand(entry: str) -> Iterator[tuple[Path | str | int, Path | None]]:
    """The locations that `entry` stands for, each file with the folder that its results are named from."""
    if is_url(entry):
        yield entry, None
        return
    path = Path(entry).expanduser()
    if re.fullmatch(r"[0-9]{1,4}", entry) and not path.exists():
        yield int(entry), None
    elif path.suffix.lower() == ".txt" and path.is_file():
        for line in _listed(path):
            yield from _expand(line)
    elif not (files := list(_files(entry, path))):
        raise UserError(f"{entry}: no images or videos here. These are read: {' '.join(_SUFFIXES)}")
    else:
        yield from files


def _files(entry: str, path: Path) -> Iterator[tuple[Path, Path]]:
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not entry or not (matches := list(matches)):
        raise UserError(f"The source '{re.sub(r':[^/]*@', ':...@', entry)}' does not exist")  # it may be a mistyped URL
    for match in matches:
        if match.is_dir():
            folder = _absolute(match)
            yield from ((match / Path(file).relative_to(folder), folder) for file in list_files(folder, _SUFFIXES))
        elif match.suffix.lower() in _SUFFIXES:
            yield match, _absolute(match).parent


def _listed(path: Path) -> list[str]:
    """A list's lines. Relative paths start from its own folder, or else from the working directory."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not readable text. Save it as UTF-8") from None
    lines = [line for line in lines if line and not line.startswith("#")]
    if not lines or any(line.lower().endswith(".txt") and not is_url(line) for line in lines):
        raise UserError(f"{path}: expected one image, video, folder or URL a line")
    return [str(path.parent / line) if not is_url(line) and (path.parent / line).exists() else line for line in lines]


def _describe(location: Path | str | int, root: str) -> Source:
    if isinstance(location, int):
        return Source("stream", location, f"camera {location}", PurePath(f"camera{location}.mp4"))
    if isinstance(location, Path):
        shown = os.fsencode(location).decode(errors="backslashreplace")
        return Source(_kind(location.name), location, shown, _absolute(location).relative_to(root))
    name, shown = file_name(location), public_part(location)
    if (kind := _kind(name)) == "stream":
        return Source(kind, location, shown, PurePath("stream.mp4"))
    return Source(kind, location, f"{shown}/.../{name}", PurePath(safe_name(name)))


def _kind(name: str) -> Kind:
    suffix = PurePath(name).suffix.lower()
    return "video" if suffix in VIDEO_SUFFIXES else "image" if suffix in IMAGE_SUFFIXES else "stream"


def _absolute(path: Path) -> Path:
    return Path(absolute(path))
