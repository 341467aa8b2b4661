"""The dataset YAML: where each split's images and labels are, and what the classes are called."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from models.architecture import MAX_CLASSES
from utils.datasets.coco import CocoFile, category_names
from utils.datasets.locations import Locator
from utils.errors import UserError
from utils.media.listing import absolute
from utils.yaml_file import BACKSLASH_ADVICE, find_yaml, read_yaml

SPLITS = ("train", "val", "test")

_KEYS = {*SPLITS, "path", "names", "nc", "kpt_shape", "iscrowd"}
_NOTHING: tuple[object, ...] = (None, "", "~", "null", "Null", "NULL", "None", [])
_SHARE = re.compile(r"\s*(-?0?[.,]\d+|-?\d+(?:[.,]\d+)?(?=\s*%))\s*(%?)\s*")  # 2024 or 1.5 is a folder


class SplitPart(NamedTuple):
    """One part of a split, with its paths as typed."""

    images: str  # a folder, or a text file of image paths
    annotations: str | None = None  # a COCO file, or a folder of VOC or YOLO files; by default YOLO's `labels`
    list: str | None = None  # a text file that picks images by name, like VOC's ImageSets

    @property
    def coco_file(self) -> str | None:
        return self.annotations if (self.annotations or "").lower().endswith(".json") else None


@dataclass(frozen=True)
class Description:
    file: Path
    root: str  # the `path` key
    splits: dict[str, tuple[SplitPart, ...]]
    shares: dict[str, float]  # of the splits that are held out of train; their `splits` are train's
    names: list[str] | None
    class_count: int | None
    download: list[str]
    generate: str | None
    keypoint_fields: int  # the product of `kpt_shape`
    iscrowd: str  # how to read COCO's crowd regions: "ignore", "object", or empty
    other_keys: list[str]

    def parts(self, splits: Iterable[str] = SPLITS) -> list[SplitPart]:
        return [part for split in splits for part in self.splits.get(split, ())]

    def entries(self, splits: Iterable[str] = SPLITS) -> list[str]:
        """Every path that these splits name."""
        return [entry for part in self.parts(splits) for entry in part if entry]

    def locator(self) -> Locator:
        generated, roboflow = bool(self.generate), "roboflow" in self.other_keys
        return Locator(self.file, self.root, self.entries(), urls=self.download, generated=generated, roboflow=roboflow)

    def class_names(self, open_coco: Callable[[Path], CocoFile] = CocoFile) -> list[str]:
        """`names`; or the categories of all COCO files, so that every command numbers them alike; or numbered names."""
        names, origin = self.names, "'names' has"
        entries = [part.coco_file for part in self.parts() if part.coco_file]
        if entries and not names:
            locator = self.locator()
            files = [file for entry in entries if (file := locator.find(entry))] or [locator.require(entries[0])]
            names, origin = category_names(map(open_coco, files)), "the annotations have"
        if not names:
            if not self.class_count:
                raise UserError(f"{self.file}: the classes are not given. Add a line such as 'names: [cat, dog]'")
            return [f"class{index}" for index in range(self.class_count)]
        if self.class_count not in (None, len(names)):
            raise UserError(f"{self.file}: 'nc' is {self.class_count}, but {origin} {len(names)}. Fix or remove 'nc'")
        return names


def read_names(data: str | Path, replacing: Sequence[str] | None = None) -> list[str]:
    """A dataset's class names, without touching its images. They must be as many as a model's that they replace."""
    names = read_description(data).class_names()
    if replacing and len(names) != len(replacing):
        raise UserError(f"{data} names {len(names)} classes, but the model has {len(replacing)}. Leave out --data")
    return names


def read_description(data: str | Path) -> Description:
    """Keys that we do not know, such as Roboflow's own, are ignored."""
    if Path(data).is_dir():
        raise UserError(f"{data} is a folder. Name the dataset's YAML file, such as {Path(data, 'data.yaml')}")
    file = Path(absolute(find_yaml(data, "data")))
    values = {key: value for key, value in read_yaml(file, as_text=True).items() if value not in _NOTHING}
    try:
        _refuse_misspelled_keys(values)
        shares = _shares(values)
        values |= dict.fromkeys(shares, values.get("train"))
        return Description(
            file=file,
            root=_text("path", values.pop("path", "")),
            splits={split: _parts(split, values.pop(split)) for split in SPLITS if split in values},
            shares=shares,
            names=_names(values.pop("names")) if "names" in values else None,
            class_count=_whole_number("nc", values.pop("nc"), lowest=1) if "nc" in values else None,
            download=[str(address).strip() for address in _one_or_more(values.pop("download", []))],
            generate=_text("generate", values.pop("generate", "")) or None,
            keypoint_fields=_keypoint_fields(values.pop("kpt_shape")) if "kpt_shape" in values else 0,
            iscrowd=_iscrowd(values.pop("iscrowd", "")),
            other_keys=list(values),
        )
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def _refuse_misspelled_keys(values: dict[str, Any]) -> None:
    """To ignore `Path` or `kpt-shape` would read other images or other boxes."""
    for key in values:
        if (ours := re.sub(r"[- ]", "_", key.lower())) in _KEYS and ours not in values:
            raise UserError(f"unknown key '{key}'. Did you mean '{ours}'?")


def _shares(values: dict[str, Any]) -> dict[str, float]:
    """From `val: 0.2` or `val: 20%`."""
    found = {split: match for split in SPLITS if (match := _SHARE.fullmatch(str(values.get(split))))}
    shares = {split: float(match[1].replace(",", ".")) / (100 if match[2] else 1) for split, match in found.items()}
    if shares and ("train" in shares or "train" not in values):
        raise UserError("to hold out a share, 'train' must name all the images, as in 'train: images' and 'val: 0.2'")
    if shares and not (min(shares.values()) > 0 and sum(shares.values()) < 1):
        raise UserError("the shares of 'val' and 'test' must be above 0, and together below 1, as in 'val: 0.2'")
    return shares


def _one_or_more(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f"'{key}' must be one path or word, not {value!r:.80}")
    if any(character < " " for character in value.strip()):
        raise UserError(f"'{key}' is {value!r:.80}. {BACKSLASH_ADVICE}")
    return value.strip()


def _parts(split: str, value: Any) -> tuple[SplitPart, ...]:
    parts = []
    for typed in _one_or_more(value):
        keys = typed if isinstance(typed, dict) else {"images": typed}
        if "images" not in keys or not set(keys) <= set(SplitPart._fields):
            raise UserError(f"'{split}' takes 'images', and optionally 'annotations' and 'list', not {list(keys)}")
        part = SplitPart(**{key: _text(split, entry) for key, entry in keys.items()})
        if not part.images or part.images.lower().endswith(".json"):
            raise UserError(f"'{split}' needs its images, as in '{split}: {{images: FOLDER, annotations: FILE.json}}'")
        parts.append(part)
    return tuple(parts)


def _whole_number(key: str, value: Any, lowest: int) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = -1.0
    if not (number.is_integer() and lowest <= number <= MAX_CLASSES):
        raise UserError(f"'{key}' takes whole numbers from {lowest} to {MAX_CLASSES:,}, not {value!r:.40}")
    return int(number)


def _keypoint_fields(value: Any) -> int:
    if not isinstance(value, list) or len(value) != 2:
        raise UserError(f"'kpt_shape' must be [points, numbers for each], such as [17, 3], not {value!r:.80}")
    points, numbers = (_whole_number("kpt_shape", entry, lowest=1) for entry in value)
    return points * numbers


def _iscrowd(value: Any) -> str:
    if value not in ("", "ignore", "object"):
        raise UserError(f"'iscrowd' must be 'ignore' or 'object', not {value!r:.80}")
    return str(value)


def _names(value: Any) -> list[str]:
    if isinstance(value, dict):
        by_index = {_whole_number("names", key, lowest=0): name for key, name in value.items()}
        if missing := [index for index in range(len(value)) if index not in by_index]:
            raise UserError(f"'names' must number its classes from 0 without a gap, but {missing[0]} is missing")
        value = [by_index[index] for index in range(len(value))]
    if not isinstance(value, list):
        raise UserError(f"'names' must be a list such as [cat, dog], not {value!r:.80}")
    for index, name in enumerate(value):
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"class {index} in 'names' is {name!r:.80}, not a name. Put it in quotes")
    return value
