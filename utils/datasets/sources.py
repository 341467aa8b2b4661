"""From one source of a split to its images, each paired with its labels."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from utils.datasets.coco import CocoFile
from utils.datasets.description import Source
from utils.datasets.faults import Faults, MissingError
from utils.datasets.locations import Locator
from utils.datasets.regions import Catalogue, ClassNames, Item
from utils.datasets.voc import read_voc_labels
from utils.datasets.yolo import CLASS_LIST, check_class_list, default_label_folder, read_yolo_labels
from utils.errors import UserError
from utils.files import MAX_LIST_BYTES, read_lines
from utils.media.images import IMAGE_SUFFIXES, list_images
from utils.media.listing import (
    FileIndex,
    absolute,
    common_folder,
    folder_of,
    is_wanted,
    list_files,
    name_of,
    without_suffix,
)

_VOC_FLAG = re.compile(r"\s(-1|0|1)$")  # VOC's lists for one class end each line with one


class _Images(NamedTuple):
    chosen: list[str]
    present: list[str]  # with their neighbours that a list leaves out, whose labels are no orphans
    folder: str  # holds them all
    whole: bool  # whether no list chose among them

    def by_path(self, key: Callable[[str], str] = str) -> FileIndex:
        """By their paths below the folder."""
        return FileIndex((key(_below(self.folder, image)), image) for image in self.present)


def catalogue_source(
    source: Source, locator: Locator, classes: ClassNames, open_coco: Callable[[Path], CocoFile], faults: Faults
) -> Catalogue:
    images = _find_images(source, locator, faults)
    if source.coco_file:
        return _pair_with_coco(images, open_coco(locator.require(source.coco_file)), classes, faults)
    folder = locator.require(source.annotations) if source.annotations else None
    return _pair_with_files(images, folder, classes, faults)


def _below(folder: str, path: str) -> str:
    return path[len(folder) :].lstrip(os.sep)


def _list_lines(path: Path) -> Iterable[tuple[str, str]]:
    """`path:line`, and the name there, without the quotes that Windows's "Copy as path" adds."""
    for number, line in enumerate(read_lines(path, MAX_LIST_BYTES), 1):
        if line and (not line.startswith("#") or re.fullmatch(r"#\S+\.\w+", line)):  # a comment, or a file "#1.jpg"
            yield f"{path}:{number}", line.strip('"').replace("\\", "/")


def _find_images(source: Source, locator: Locator, faults: Faults) -> _Images:
    path = locator.require(source.images)
    if path.is_dir():
        found = list_images(path)
        images = _Images(found, found, str(path), whole=True)
    elif is_wanted(path.name, IMAGE_SUFFIXES):
        raise UserError(f"{path} is one image. A split names a folder of images, or a text file that lists them")
    else:
        images = _read_image_list(path, locator, faults)
    if source.list:
        path = locator.require(source.list)
        images = images._replace(chosen=_pick(images, path, faults), whole=False)
    if not images.chosen:
        raise MissingError(f"{path}: found no images ({' '.join(IMAGE_SUFFIXES)})")
    return images


def _read_image_list(path: Path, locator: Locator, faults: Faults) -> _Images:
    bases = list(dict.fromkeys(map(absolute, (path.parent, locator.roots[0], locator.file.parent, Path()))))
    chosen = []
    for place, name in _list_lines(path):
        tried = [absolute(os.path.join(base, name)) for base in bases]  # noqa: PTH118
        image = next(filter(os.path.isfile, tried), None)
        if image is None and is_wanted(Path(name).name, IMAGE_SUFFIXES):
            faults.of_images.append(f"{place}: '{name}' was not found. Tried {', '.join(dict.fromkeys(tried))}")
        elif image is None and not any(map(os.path.exists, tried)):
            faults.of_images.append(f"{place}: {name!r:.80} is no image's path. Bare names belong under 'list'")
        elif image and is_wanted(name_of(image), IMAGE_SUFFIXES):  # `ls` also lists Thumbs.db
            chosen.append(image)
    folders = set(map(folder_of, chosen))
    neighbours = (image for folder in folders for image in list_files(folder, IMAGE_SUFFIXES, recursive=False))
    return _Images(sorted(chosen), sorted({*chosen, *neighbours}), common_folder(folders), whole=False)


def _pick(images: _Images, path: Path, faults: Faults) -> list[str]:
    by_stem, by_name = images.by_path(without_suffix), images.by_path()
    offered, chosen = set(images.chosen), []
    for place, name in _list_lines(path):
        unflagged = _VOC_FLAG.sub("", name).rstrip()
        matches = by_stem.find_by_ending(name) or by_stem.find_by_ending(unflagged) or by_name.find_by_ending(name)
        matches = [image for image in matches if image in offered]
        if len(matches) == 1:
            chosen += matches
        else:
            faults.of_images.append(f"{place}: {_not_one_image(name, matches, images.folder)}")
    return sorted(chosen)


def _not_one_image(name: str, matches: list[str], folder: str) -> str:
    if matches:
        return f"{name!r:.200} could be {matches[0]} or {matches[1]}"
    return f"no image {name!r:.200} is in {folder}"


def _pair_with_coco(images: _Images, coco: CocoFile, classes: ClassNames, faults: Faults) -> Catalogue:
    index = images.by_path()
    items = defaultdict(list)
    for position, (image_id, record) in enumerate(coco.images.items()):
        name, origin = str(record["file_name"]), f"{coco.path}:images[{position}]"
        matches = index.find_by_ending(name)
        if len(matches) == 1:
            items[matches[0]].append(Item(matches[0], image_id, origin, partial(coco.read, classes, image_id)))
        elif matches or images.whole:
            faults.of_images.append(f"{origin}: {_not_one_image(name, matches, images.folder)}")
    return Catalogue(
        items=[item for image in images.chosen for item in items.get(image, ())],
        orphans=coco.orphans,
        no_labels=f"{coco.path} has no annotations for them",
        unlisted=[image for image in images.chosen if image not in items],
    )


def _pair_with_files(images: _Images, folder: Path | None, classes: ClassNames, faults: Faults) -> Catalogue:
    """Each label file looks for its image, which finds the orphans on the way."""
    if folder is None:
        matches, read = _match_default_labels(images), read_yolo_labels
        first = Path(images.chosen[0])
        tried = default_label_folder(first.parent) / f"{first.stem}.txt"
        no_labels = f"The labels of {first.name} were sought at {tried}. For COCO or VOC labels, set 'annotations'"
    elif folder.is_dir():
        matches, read = _match_named_labels(images, folder, ".xml"), read_voc_labels
        if not any(matches.values()):
            matches, read = _match_named_labels(images, folder, ".txt"), read_yolo_labels
        no_labels = f"The labels were sought in files such as {folder / Path(images.chosen[0]).stem}.xml or .txt"
    else:
        raise UserError(f"{folder}: 'annotations' is a COCO .json file, or a folder of VOC .xml or YOLO .txt files")

    origins, unclear = _assign(matches)
    faults.of_images += [unclear[image] for image in images.chosen if image in unclear]
    reader = partial(read, classes)
    items = [Item(image, _id(image), origins.get(image, ""), reader) for image in images.chosen if image not in unclear]
    catalogue = Catalogue(items, [], no_labels)
    for file in (file for file, owners in matches.items() if not owners):
        if Path(file).name.lower() == CLASS_LIST:
            catalogue.warnings += check_class_list(file, classes.names)
        else:
            catalogue.orphans.append(file)
    return catalogue


def _match_named_labels(images: _Images, folder: Path, suffix: str) -> dict[str, list[str]]:
    """Each label file in `folder`, with its images. `train/1.txt` is not for images/val, where images/train exists."""
    own = Path(images.folder)

    @cache
    def is_for_neighbour(subfolder: str) -> bool:
        neighbour = own.parent / subfolder
        if not neighbour.is_dir() or neighbour.samefile(own) or (own / subfolder).is_dir():
            return False
        return bool(list_images(neighbour))

    index, matches = images.by_path(without_suffix), {}
    for file in list_files(folder, [suffix]):
        name = without_suffix(_below(str(folder), file))
        subfolder, separator, _ = name.partition(os.sep)
        if not (separator and is_for_neighbour(subfolder)):
            matches[file] = index.find_by_ending(name)
    return matches


def _match_default_labels(images: _Images) -> dict[str, list[str]]:
    """Each label file, with the images that it belongs to."""
    label_folders = {}
    for folder in set(map(folder_of, images.present)):
        label_folder = default_label_folder(Path(folder))
        label_folders[folder] = f"{label_folder}{os.sep}" if label_folder.is_dir() else folder
    files = {file for folder in label_folders.values() for file in list_files(folder, [".txt"], recursive=False)}
    if images.whole and (top := default_label_folder(Path(images.folder))).is_dir() and str(top) != images.folder:
        files.update(list_files(top, [".txt"]))  # also folders of labels that have no folder of images

    def expected(image: str) -> str:
        folder = folder_of(image)
        return label_folders[folder] + without_suffix(image[len(folder) :])

    index = FileIndex((expected(image), image) for image in images.present)
    return {file: index.find(without_suffix(file)) for file in sorted(files)}


def _assign(matches: dict[str, list[str]]) -> tuple[dict[str, str], dict[str, str]]:
    """Each image's label file, and a fault for each image where that is unclear. 1.jpg and 1.png share 1.txt."""
    origins: dict[str, str] = {}
    unclear = {}
    for file, owners in matches.items():
        shared = len(owners) > 1 and len(set(map(without_suffix, owners))) > 1
        for image in owners:
            if shared:
                unclear[image] = f"{file}: these could be the labels of {owners[0]} or {owners[-1]}"
            elif origins.setdefault(image, file) != file:
                unclear[image] = f"{image}: its labels could be {origins[image]} or {file}"
    return origins, unclear


def _id(image: str) -> int | str:
    stem = without_suffix(name_of(image))
    return int(stem) if stem.isascii() and stem.isdigit() and len(stem) < 19 else stem  # 19 digits can pass an int64
