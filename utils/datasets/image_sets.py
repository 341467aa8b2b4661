"""The images that one part of a split names: those of a folder, or of a list."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from utils.datasets.description import SplitPart
from utils.datasets.faults import Faults, MissingError
from utils.datasets.locations import Locator, find_ending
from utils.errors import UserError
from utils.files import MAX_LIST_BYTES, read_lines
from utils.media.images import IMAGE_SUFFIXES
from utils.media.listing import (
    FileIndex,
    Skipped,
    absolute,
    common_folder,
    folder_of,
    is_wanted,
    list_files,
    name_of,
    without_suffix,
)

LABEL_SUFFIXES = (".txt", ".xml", ".json")  # JSON is listed so that LabelMe's files are noticed

_SUFFIXES = {*IMAGE_SUFFIXES, *LABEL_SUFFIXES}
_VOC_FLAG = re.compile(r"\s(-1|0|1)$")  # VOC's lists for one class end each line with one


class ImageSet(NamedTuple):
    chosen: list[str]
    present: list[str]  # also the images in their folders that a list leaves out, so their labels are not orphans
    beside: list[str]  # the files among them that may hold labels
    folder: str  # holds them all
    whole: bool  # true where a whole folder was named, not a list
    skipped: Skipped

    def by_path(self, key: Callable[[str], str] = str) -> FileIndex:
        """By their paths below the folder."""
        return FileIndex((key(below(self.folder, image)), image) for image in self.present)


def find_images(part: SplitPart, locator: Locator, faults: Faults) -> ImageSet:
    path, skipped = locator.require(part.images), Skipped()
    if path.is_dir():
        found, beside = _images_and_others(list_files(path, _SUFFIXES, skipped=skipped))
        images = ImageSet(found, found, beside, str(path), True, skipped)
    elif is_wanted(path.name, IMAGE_SUFFIXES):
        raise UserError(f"{path} is one image. A split names a folder of images, or a text file that lists them")
    else:
        chosen = _read_image_list(path, locator, faults, skipped)
        folders = set(map(folder_of, chosen))
        neighbours = [file for folder in folders for file in list_files(folder, _SUFFIXES, recursive=False)]
        found, beside = _images_and_others(neighbours)
        images = ImageSet(chosen, sorted({*chosen, *found}), beside, common_folder(folders), False, skipped)
    if part.list:
        path = locator.require(part.list)
        images = images._replace(chosen=_pick(images, path, faults), whole=False)
    if not images.chosen:
        others = f". Skipped: {skipped}" if skipped else ""
        raise MissingError(f"{path}: found no images ({' '.join(IMAGE_SUFFIXES)}){others}")
    return images


def below(folder: str, path: str) -> str:
    return path[len(folder) :].lstrip(os.sep)


def not_one_image(name: str, matches: list[str], folder: str) -> str:
    if matches:
        return f"{name!r:.200} could be {matches[0]} or {matches[1]}"
    return f"no image {name!r:.200} is in {folder}"


def _images_and_others(files: list[str]) -> tuple[list[str], list[str]]:
    images: list[str] = []
    others: list[str] = []
    for file in files:
        (others if file[-5:].lower().endswith(LABEL_SUFFIXES) else images).append(file)
    return images, others


def _list_lines(path: Path) -> Iterable[tuple[str, str]]:
    """`path:line`, and the name there, without the quotes that Windows's "Copy as path" adds."""
    for number, line in enumerate(read_lines(path, MAX_LIST_BYTES), 1):
        if line and (not line.startswith("#") or re.fullmatch(r"#\S+\.\w+", line)):  # a comment, or a file "#1.jpg"
            yield f"{path}:{number}", line.strip('"').replace("\\", "/")


def _read_image_list(path: Path, locator: Locator, faults: Faults, skipped: Skipped) -> list[str]:
    bases = list(dict.fromkeys(map(absolute, (path.parent, locator.roots[0], *locator.bases))))
    chosen, missing = [], {}
    for place, name in _list_lines(path):
        tried = dict.fromkeys(absolute(os.path.join(base, name)) for base in bases)  # noqa: PTH118
        found = list(filter(os.path.isfile, tried))
        if not is_wanted(name.rpartition("/")[2], IMAGE_SUFFIXES):
            if any(map(os.path.exists, tried)):  # `ls` also lists Thumbs.db
                skipped.add(name_of(name))
            else:
                faults.of_images.append(f"{place}: {name!r:.80} is not an image's path. Bare names belong under 'list'")
        elif found:  # as in YOLOv5, ./ starts from the list's folder
            chosen.append(found[0] if name.startswith("./") else locator.choose(f"{place}: '{name}'", found))
        else:
            missing[f"{place}: '{name}' was not found. Tried {', '.join(tried)}"] = name
    if missing and not chosen and (moved := find_ending(Path(name := min(missing.values())), list(map(Path, bases)))):
        raise MissingError(
            f"{path}: none of its images was found. It has '{name}', and {moved} exists. If you mean that one, "
            f"write the lines like this: {Path(os.path.relpath(moved, path.parent)).as_posix()}"
        )
    faults.of_images += missing
    return sorted(chosen)


def _pick(images: ImageSet, path: Path, faults: Faults) -> list[str]:
    by_stem, by_name = images.by_path(without_suffix), images.by_path()
    offered, chosen = set(images.chosen), []
    for place, name in _list_lines(path):
        unflagged = _VOC_FLAG.sub("", name).rstrip()
        matches = by_stem.find_by_ending(name) or by_stem.find_by_ending(unflagged) or by_name.find_by_ending(name)
        matches = [image for image in matches if image in offered]
        if len(matches) == 1:
            chosen += matches
        else:
            faults.of_images.append(f"{place}: {not_one_image(name, matches, images.folder)}")
    return sorted(chosen)
