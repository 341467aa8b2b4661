"""Which label file belongs to which image. Each file looks for its image, so that none goes unnoticed."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from utils.datasets.image_sets import LABEL_SUFFIXES, ImageSet, below
from utils.media.images import IMAGE_SUFFIXES, list_images
from utils.media.listing import FileIndex, folder_of, is_wanted, list_files, name_of, without_suffix

_AS_BACKGROUND = "If the image is a background, give it an empty .txt file"


@dataclass
class Pairing:
    files: dict[str, str] = field(default_factory=dict)  # each labelled image's label file
    faults: dict[str, str] = field(default_factory=dict)  # for each image whose labels are unclear
    orphans: list[str] = field(default_factory=list)  # label files without an image
    unread: int = 0  # label files of images that have a YOLO file in the usual place


def default_label_folder(image_folder: Path, name: str = "labels") -> Path:
    """The last folder named `images` becomes `labels`. Without one, labels lie beside their images."""
    return _renamed(image_folder, "images", name) or image_folder


def pair_with_folder(images: ImageSet, folder: Path) -> Pairing:
    """With the files below `folder`. There, `train/1.txt` is not for images/val, where images/train exists."""
    own = Path(images.folder)

    @cache
    def is_for_neighbour(subfolder: str) -> bool:
        neighbour = own.parent / subfolder
        if not neighbour.is_dir() or neighbour.samefile(own) or (own / subfolder).is_dir():
            return False
        return bool(list_images(neighbour))

    index, owners = images.by_path(without_suffix), {}
    for file in list_files(folder, LABEL_SUFFIXES):
        name = below(str(folder), file)
        subfolder, separator, _ = name.partition(os.sep)
        if not (separator and is_for_neighbour(subfolder)):
            owners[file] = _images_of(name, index.find_by_ending)
    return _pair(owners, usual=None)


def pair_by_convention(images: ImageSet) -> Pairing:
    """With the files in `labels`, in any letter case, and those beside the images."""
    subfolders = cache(_subfolders)

    def label_folders(folder: Path) -> list[str]:
        top = _named(folder, "images")
        names = [other.name for other in subfolders(top.parent) if other.name.lower() == "labels"] if top else []
        return [f"{path}{os.sep}" for name in names if (path := default_label_folder(folder, name)).is_dir()]

    image_folders = sorted(set(map(folder_of, images.present)))
    image_folder_of = {place: folder for folder in image_folders for place in label_folders(Path(folder))}
    tops = label_folders(Path(images.folder)) if images.whole else []  # with labels that have no folder of images
    files = [file for top in tops for file in list_files(top, LABEL_SUFFIXES, skipped=images.skipped)]
    for place in sorted(image_folder_of.keys() - set(map(folder_of, files))):
        files += list_files(place, LABEL_SUFFIXES, recursive=False)

    index, owners = FileIndex((without_suffix(image), image) for image in images.present), {}
    for file in files:
        place = folder_of(file)
        owners[file] = _images_of(image_folder_of.get(place, place) + file[len(place) :], index.find)
    for file in images.beside:
        if file not in owners and ((found := _images_of(file, index.find)) or not files):
            owners[file] = found
        elif file not in owners:
            images.skipped.add(name_of(file))
    pairing = _pair(owners, usual=set(image_folder_of))

    # A folder without any label is one of backgrounds, unless files of its images' names lie unused nearby.
    if bare := set(image_folders) - set(map(folder_of, pairing.files)):
        nearby = _UnusedFiles(pairing.orphans)
        for image in images.chosen:
            if folder_of(image) in bare and (unused := nearby.find(image)):
                expected = default_label_folder(Path(folder_of(image))) / f"{Path(image).stem}.txt"
                pairing.faults[image] = (
                    f"{unused}: this looks like the labels that were expected at {expected}. "
                    f"Move it, or name its folder as 'annotations'. {_AS_BACKGROUND}"
                )
    return pairing


def _pair(owners: dict[str, list[str]], usual: set[str] | None) -> Pairing:
    """1.jpg and 1.png share 1.txt. With `usual` folders, YOLO files go before VOC, and files there before others."""

    def rank(file: str) -> tuple[int, bool]:
        suffix = LABEL_SUFFIXES.index(file[file.rfind(".") :].lower())
        return (LABEL_SUFFIXES[suffix] == ".json", False) if usual is None else (suffix, folder_of(file) not in usual)

    pairing = Pairing()
    for file, images in owners.items():
        if not images and not file.lower().endswith(".json"):
            pairing.orphans.append(file)
        for image in images:
            if len(images) > 1 and len(set(map(without_suffix, images))) > 1:
                pairing.faults[image] = f"{file}: these could be the labels of {images[0]} or {images[-1]}"
            elif (other := pairing.files.setdefault(image, file)) != file:
                if rank(other) == rank(file):
                    pairing.faults[image] = f"{image}: its labels could be {other} or {file}. Remove one"
                pairing.files[image] = min(other, file, key=rank)
                pairing.unread += 1
    for image, file in pairing.files.items():
        if file[-5:].lower() == ".json":
            pairing.faults[image] = (
                f"{file}: JSON files for single images are not read. Convert them to YOLO or COCO. {_AS_BACKGROUND}"
            )
    return pairing


class _UnusedFiles:
    """Label files that belong to no image: the `orphans`, and those in the folders next to an image's own."""

    def __init__(self, orphans: list[str]) -> None:
        self._orphans = {without_suffix(name_of(file)): file for file in orphans}
        self._below = cache(lambda parent, rest: dict(_unused_files(parent, rest)))
        self._around = cache(self._search)

    def find(self, image: str) -> str | None:
        stem = without_suffix(name_of(image))
        return next((files[stem] for files in self._around(folder_of(image)) if stem in files), None)

    def _search(self, name: str) -> list[dict[str, str]]:
        folder = Path(name)
        places = [(folder.parent, Path()), (default_label_folder(folder).parent, Path())]  # Annotations, labels/valid
        if top := _named(folder, "images"):  # annotations/train, annotations
            places += [(top.parent, folder.relative_to(top)), (top.parent, Path())]
        return [self._orphans, *(self._below(*place) for place in places)]


def _unused_files(parent: Path, rest: Path) -> Iterator[tuple[str, str]]:
    """Stems and paths of the label files in `parent/*/rest`, except in folders that have their own images."""
    for folder in (subfolder / rest for subfolder in _subfolders(parent)):
        with suppress(OSError):
            if not any(_has_images(other) for other in (folder, _renamed(folder, "labels", "images")) if other):
                yield from (
                    (without_suffix(name_of(file)), file)
                    for file in list_files(folder, LABEL_SUFFIXES, recursive=False)
                )


def _has_images(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(is_wanted(entry.name, IMAGE_SUFFIXES) for entry in entries)
    return False


def _subfolders(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    return []


def _named(folder: Path, name: str) -> Path | None:
    """The last folder of that name in the path, in any letter case."""
    return next((other for other in (folder, *folder.parents) if other.name.lower() == name), None)


def _renamed(folder: Path, old: str, new: str) -> Path | None:
    return (top := _named(folder, old)) and top.with_name(new) / folder.relative_to(top)


def _images_of(file: str, find: Callable[[str], list[str]]) -> list[str]:
    """The labels of a.jpg are named a.txt, or by some tools a.jpg.txt."""
    stem = file[: file.rfind(".")]
    return find(stem) or [image for image in find(without_suffix(stem)) if name_of(image) == name_of(stem)]
