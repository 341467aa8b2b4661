"""Reading `--source`: what each source is, how messages call it, and the name that its results get."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Literal

from utils.console import say
from utils.errors import UserError
from utils.files import MAX_LIST_BYTES, read_lines, user_path
from utils.media.images import IMAGE_SUFFIXES
from utils.media.listing import HEIC_SUFFIXES, Skipped, absolute, is_run_folder, list_files
from utils.media.names import safe_name, short_stem, unique_names, unique_stems
from utils.media.urls import file_name, is_url, public_part
from utils.wording import counted, listed

VIDEO_SUFFIXES = (".asf", ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv")
_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)

Kind = Literal["image", "video", "stream"]
_Found = tuple[Path | str | int, Path | None]


@dataclass(frozen=True)
class Source:
    kind: Kind
    location: Path | str | int = field(repr=False)  # a file, a URL with its secrets, or a camera's number
    shown: str  # for messages and tables
    name: PurePath  # of its picture or video in the run's folder
    stem: str = ""  # that its labels and crops are named by; it may hold folders


def find_sources(entries: Sequence[str]) -> list[Source]:
    """Each source once, with names that no two share: files keep their places below their common folder."""
    skipped = Skipped()
    found = [pair for entry in entries for pair in _expand(entry, skipped)]
    if skipped:
        say(f"Skipped: {skipped}")
    try:
        root = os.path.commonpath([folder for _, folder in found if folder] or [Path()])
    except ValueError:
        raise UserError("The sources lie on different drives. Give each drive its own run") from None
    sources = {}
    for location, _ in found:
        source = _describe(location, root)
        sources[_absolute(location) if isinstance(location, Path) else location] = source
    return _with_unique_names(list(sources.values()))


def _with_unique_names(sources: Sequence[Source]) -> list[Source]:
    names = unique_names(source.name for source in sources)
    stems = unique_stems(names, [name for name, source in zip(names, sources, strict=True) if source.kind != "image"])
    outputs = unique_names(map(_output_name, sources, names, stems))
    uses = Counter(source.shown for source in sources)  # URLs can differ only in parts that are never shown
    return [
        replace(source, name=name, stem=stem, shown=source.shown + (f" ({stem})" if uses[source.shown] > 1 else ""))
        for source, name, stem in zip(sources, outputs, stems, strict=True)
    ]


def _output_name(source: Source, name: PurePath, stem: str) -> PurePath:
    """Videos are written as MP4, and HEIC, which is slow to write, as JPEG."""
    if source.kind == "image":
        return PurePath(f"{stem}.jpg") if name.suffix.lower() in HEIC_SUFFIXES else name
    return name if name.suffix.lower() == ".mp4" else PurePath(f"{stem}.mp4")


def _expand(entry: str, skipped: Skipped) -> Iterator[_Found]:
    """The locations that `entry` stands for, each file with the folder that its results are named from."""
    if is_url(entry):
        yield entry, None
        return
    path = user_path(entry)
    if re.fullmatch(r"[0-9]{1,4}", entry) and not path.exists():
        yield int(entry), None
    elif _is_list(entry):
        yield from _expand_list(path, skipped)
    elif not (files := list(_files(entry, skipped))):
        others = f" Skipped: {skipped}." if skipped else ""
        raise UserError(f"{entry}: no images or videos here.{others} These are read: {' '.join(_SUFFIXES)}")
    else:
        yield from files


def _matches(entry: str, skipped: Skipped) -> list[Path]:
    """A name is a glob only where no file has it, so `[1].jpg` and `day [1]/*.jpg` need no escaping."""
    path = user_path(entry)
    if path.exists():
        return [path]
    folder = next((parent for parent in path.parents if parent.exists()), Path(path.anchor))
    names = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    runs: set[Path] = set()
    if "**" in entry:  # run folders are skipped, as when a folder is listed
        parents = {parent for name in names for parent in (Path(name), *Path(name).parents[:-1]) if parent.name}
        runs = {parent for parent in parents if (folder / parent).is_dir() and is_run_folder(folder / parent)}
        skipped.update("run folder" for run in runs if runs.isdisjoint(run.parents))
    return [folder / name for name in map(Path, sorted(names)) if runs.isdisjoint((name, *name.parents))]


def _files(entry: str, skipped: Skipped) -> Iterator[tuple[Path, Path]]:
    if not entry or not (matches := _matches(entry, skipped)):
        raise UserError(f"The source '{re.sub(r':[^/]*@', ':...@', entry)}' does not exist")  # it may be a mistyped URL
    for match in matches:
        if match.is_dir():
            folder = _absolute(match)
            files = list_files(folder, _SUFFIXES, skipped=skipped)
            yield from ((match / Path(file).relative_to(folder), folder) for file in files)
        elif match.suffix.lower() in _SUFFIXES:
            yield match, _absolute(match).parent
        else:
            skipped.add(match.name)


def _is_list(entry: str) -> bool:
    path = user_path(entry)
    return path.suffix.lower() == ".txt" and path.is_file()


def _expand_list(path: Path, skipped: Skipped) -> list[_Found]:
    found: list[_Found] = []
    faults = []
    for number, line in enumerate(read_lines(path, MAX_LIST_BYTES), 1):
        if line and not line.startswith("#"):
            try:
                found += _expand(_entry_of(line, path.parent), skipped)
            except UserError as error:
                faults.append(f"{path}:{number}: {error}")
    if faults:
        raise UserError(f"{path} has {counted(len(faults), 'fault')}:\n{listed(faults)}")
    if not found:
        raise UserError(f"{path}: expected one image, video, folder or URL a line")
    return found


def _entry_of(line: str, folder: Path) -> str:
    """The entry that a list's line means. Paths start from the list's `folder`, or else from the working directory."""
    line = line.strip('"') or line  # as Windows copies a path
    if is_url(line):
        return line
    spellings = (spelling for text in (line, line.replace("\\", "/")) for spelling in (str(folder / text), text))
    entry = next((spelling for spelling in spellings if _matches(spelling, Skipped())), line)
    if _is_list(entry):
        raise UserError("a list cannot name another list")
    return entry


def _describe(location: Path | str | int, root: str) -> Source:
    if isinstance(location, int):
        return Source("stream", location, f"camera {location}", PurePath(f"camera{location}.mp4"))
    if isinstance(location, Path):
        shown = os.fsencode(location).decode(errors="backslashreplace")
        name = _absolute(location).relative_to(root)
        return Source(_kind(location.name), location, shown, name.with_stem(short_stem(name.stem)))
    file, shown = file_name(location), public_part(location)
    if (kind := _kind(file)) == "stream":
        return Source(kind, location, shown, PurePath("stream.mp4"))
    return Source(kind, location, f"{shown}/.../{file}", PurePath(safe_name(file)))


def _kind(name: str) -> Kind:
    suffix = PurePath(name).suffix.lower()
    return "video" if suffix in VIDEO_SUFFIXES else "image" if suffix in IMAGE_SUFFIXES else "stream"


def _absolute(path: Path) -> Path:
    return Path(absolute(path))
