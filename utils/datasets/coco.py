"""COCO JSON: one file for many images, with boxes as left, top, width and height in pixels."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from utils.datasets.regions import (
    ClassNames,
    Labels,
    Region,
    check_stated_size,
    name_key,
    normalised,
    rotated,
    to_number,
)
from utils.errors import UserError
from utils.files import read_bytes

MAX_BYTES = 4 << 30  # nine times COCO's train2017
POLYGON_SLACK = 2  # pixels by which an outline may miss its box

Id = int | str


class Category(NamedTuple):
    id: Id
    name: str
    used: bool


class CocoFile:
    """The parsed file. A fault in its structure is raised at once; one in an image's annotations, when it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        document = _parse(path)
        try:
            self.images = _by_id(document, "images", "file_name")
            self._categories = _by_id(document, "categories", "name")
            self._annotations: dict[Id, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
            used = set()
            for position, annotation in enumerate(_records(document, "annotations")):
                image, category = (_id(annotation, key, "annotations", position) for key in ("image_id", "category_id"))
                self._annotations[image].append((position, annotation))
                used.add(category)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        # Roboflow adds the supercategory of all classes as one more category, which labels nothing.
        groups = {str(record.get("supercategory")) for record in self._categories.values()}
        self.categories = [
            Category(id, name, id in used)
            for id, record in self._categories.items()
            if (name := _name(record)) not in groups or id in used or name == record.get("supercategory")
        ]

    @property
    def orphans(self) -> list[str]:
        """Annotations of images that the file does not list."""
        return [f"{self.path}: image_id {id}" for id in self._annotations if id not in self.images]

    def read(self, classes: ClassNames, image_id: Id, origin: str, size: tuple[int, int]) -> Labels:
        image = self.images[image_id]
        regions, faults = [], []
        try:
            check_stated_size(image.get("height"), image.get("width"), size)
        except UserError as error:
            return Labels(faults=[f"{origin}: {error}"])
        for position, annotation in self._annotations.get(image_id, ()):
            try:
                regions.append(self._region(classes, annotation, size))
            except UserError as error:
                faults.append(f"{self.path}:annotations[{position}]: {error}")
        return Labels(regions, faults)

    def _region(self, classes: ClassNames, annotation: dict[str, Any], size: tuple[int, int]) -> Region:
        category = self._categories.get(_id(annotation, "category_id"))
        if category is None:
            raise UserError(f"category_id {annotation['category_id']!r:.40} is not among the categories")
        box = annotation.get("bbox")
        if not isinstance(box, list) or len(box) != 4:
            raise UserError(f"bbox is {box!r:.80}, not [left, top, width, height]")
        x, y, width, height = (to_number(value, "a bbox value") for value in box)
        if max(x + width, y + height) <= 1 < min(size) and min(width, height) > 0 and max(width, height) < 1:
            raise UserError(f"bbox {box} looks normalised, but COCO's boxes are in pixels")
        corners = x, y, x + width, y + height
        area = to_number(annotation.get("area") or 0, "area")
        crowd = to_number(annotation.get("iscrowd") or 0, "iscrowd") != 0
        polygon = _polygon(annotation.get("segmentation"), corners, size)
        attributes = annotation.get("attributes")
        degrees = attributes.get("rotation") if isinstance(attributes, dict) and not (crowd or polygon) else 0
        left, top, right, bottom = normalised(*rotated(*corners, to_number(degrees or 0, "rotation")), size)
        return Region(classes.by_name(_name(category)), left, top, right, bottom, area, crowd, polygon=polygon)


def category_names(files: Iterable[CocoFile]) -> list[str]:
    """The names in all the files, in the order of their ids."""
    categories = [category for file in files for category in file.categories]
    categories.sort(key=lambda category: (isinstance(category.id, str), category.id))
    return list({name_key(category.name): category.name for category in categories}.values())


def category_ids(names: Sequence[str], files: Iterable[CocoFile]) -> list[int]:
    """Each name's id in the first file that has one. Other names get free ids; without files, that is their index."""
    ids: dict[str, int] = {}
    for file in files:
        for category in sorted(file.categories, key=lambda category: not category.used):
            if isinstance(category.id, int):
                ids.setdefault(name_key(category.name), category.id)
    free = max(ids.values(), default=-1) + 1
    return [ids.get(name_key(name), free + index) for index, name in enumerate(names)]


def _parse(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_bytes(path, MAX_BYTES), object_hook=_compact)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}, column {error.colno}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}: its values are nested too deep, or a number is too long") from None
    if not isinstance(document, dict) or "images" not in document:
        raise UserError(f"{path}: COCO annotations are an object with 'images', 'categories' and 'annotations'")
    return document


def _compact(record: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a file. Keep those in one piece, at an eighth of the memory of Python's floats."""
    pieces = record.pop("segmentation", None)
    if isinstance(pieces, list) and len(pieces) == 1:
        with suppress(TypeError, OverflowError):  # the box alone will do
            record["segmentation"] = array("f", pieces[0])
    return record


def _records(document: dict[str, Any], section: str) -> list[dict[str, Any]]:
    records = document.get(section) or []
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UserError(f"'{section}' must be a list of objects")
    return records


def _by_id(document: dict[str, Any], section: str, name_field: str) -> dict[Id, dict[str, Any]]:
    records = {}
    for position, record in enumerate(_records(document, section)):
        id = _id(record, "id", section, position)
        if id in records:
            raise UserError(f"{section}[{position}] repeats the id {id!r}")
        if not isinstance(name := record.get(name_field), str | int) or not str(name).strip():
            raise UserError(f"{section}[{position}] has no '{name_field}'")
        records[id] = record
    return records


def _id(record: dict[str, Any], key: str, section: str = "", position: int = 0) -> Id:
    """7, 7.0 and "7" are one id, since exporters mix them within a file. "007" stays text."""
    value = record.get(key)
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 19 and str(int(value)) == value else value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise UserError(f"{section}[{position}] needs a whole number or text as its '{key}', not {value!r:.40}")


def _name(category: dict[str, Any]) -> str:
    return str(category["name"]).strip()


def _polygon(outline: Sequence[float] | None, corners: Sequence[float], size: tuple[int, int]) -> tuple[float, ...]:
    """Warps take an object's new box from its outline, so one that does not span the box is left out."""
    if outline is None or len(outline) < 6 or len(outline) % 2 or not abs(sum(outline)) < float("inf"):
        return ()
    xs, ys = outline[::2], outline[1::2]
    bounds = min(xs), min(ys), max(xs), max(ys)
    if any(abs(bound - corner) > POLYGON_SLACK for bound, corner in zip(bounds, corners, strict=True)):
        return ()
    return tuple(value for x, y in zip(xs, ys, strict=True) for value in (x / size[1], y / size[0]))
