"""The dataset YAML: where each split's images and labels are, and what the classes are called."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from utils.datasets.coco import CocoFile, category_names
from utils.datasets.locations import Locator
from utils.errors import UserError
from utils.media.listing import absolute
from utils.yaml_file import BACKSLASH_ADVICE, find_yaml, read_yaml

SPLITS = ("train", "val", "test")
MAX_CLASSES = 100_000

_NOTHING: tuple[object, ...] = (None, "", "~", "null", "Null", "NULL", "None", [])


class Source(NamedTuple):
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
    splits: dict[str, tuple[Source, ...]]
    names: list[str] | None
    class_count: int | None
    download: list[str]
    generate: str | None
    other_keys: list[str]

    def entries(self, splits: Iterable[str] = SPLITS) -> list[str]:
        """Every path that these splits name."""
        return [entry for split in splits for source in self.splits.get(split, ()) for entry in source if entry]

    def locator(self) -> Locator:
        return Locator(self.file, self.root, self.entries(), urls=self.download, generated=bool(self.generate))

    def class_names(self, open_coco: Callable[[Path], CocoFile] = CocoFile) -> list[str]:
        """`names`; or the categories of all COCO files, so that every command numbers them alike; or numbered names."""
        names, origin = self.names, "'names' has"
        entries = [source.coco_file for sources in self.splits.values() for source in sources if source.coco_file]
        if entries and not names:
            locator = self.locator()
            files = [file for entry in entries if (file := locator.find(entry))] or [locator.require(entries[0])]
            names, origin = category_names(map(open_coco, files)), "the annotations have"
        if not names:
            if not self.class_count:
                raise UserError(f"{self.file}: the classes are not given. Add a line such as 'names: [cat, dog]'")
            return [f"class{index}" for index in range(self.class_count)]
        if self.class_count not in (None, len(names)):
            raise UserError(f"{self.file}: 'nc' is {self.class_count}, but {origin} {len(names)}. Mend or remove 'nc'")
        return names


def read_names(data: str | Path, replacing: Sequence[str] | None = None) -> list[str]:
    """A dataset's class names, without touching its images. They must be as many as a model's that they replace."""
    names = read_description(data).class_names()
    if replacing and len(names) != len(replacing):
        raise UserError(f"{data} names {len(names)} classes, but the model has {len(replacing)}. Leave out --data")
    return names


def read_description(data: str | Path) -> Description:
    """Keys that we do not know, such as Roboflow's own, are passed over."""
    if Path(data).is_dir():
        raise UserError(f"{data} is a folder. Name the dataset's YAML file, such as {Path(data, 'data.yaml')}")
    file = Path(absolute(find_yaml(data, "data")))
    values = {key: value for key, value in read_yaml(file, as_text=True).items() if value not in _NOTHING}
    try:
        return Description(
            file=file,
            root=_text("path", values.pop("path", "")),
            splits={split: _sources(split, values.pop(split)) for split in SPLITS if split in values},
            names=_names(values.pop("names")) if "names" in values else None,
            class_count=_whole_number("nc", values.pop("nc"), lowest=1) if "nc" in values else None,
            download=[str(address).strip() for address in _one_or_more(values.pop("download", []))],
            generate=_text("generate", values.pop("generate", "")) or None,
            other_keys=list(values),
        )
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def _one_or_more(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f"'{key}' must be one path or word, not {value!r:.80}")
    if any(character < " " for character in value.strip()):
        raise UserError(f"'{key}' is {value!r:.80}. {BACKSLASH_ADVICE}")
    return value.strip()


def _sources(split: str, value: Any) -> tuple[Source, ...]:
    sources = []
    for part in _one_or_more(value):
        keys = part if isinstance(part, dict) else {"images": part}
        if "images" not in keys or not set(keys) <= set(Source._fields):
            raise UserError(f"'{split}' takes 'images', and optionally 'annotations' and 'list', not {list(keys)}")
        source = Source(**{key: _text(split, entry) for key, entry in keys.items()})
        if not source.images or source.images.lower().endswith(".json"):
            raise UserError(f"'{split}' needs its images, as in '{split}: {{images: FOLDER, annotations: FILE.json}}'")
        sources.append(source)
    return tuple(sources)


def _whole_number(key: str, value: Any, lowest: int) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = -1.0
    if not (number.is_integer() and lowest <= number <= MAX_CLASSES):
        raise UserError(f"'{key}' takes whole numbers from {lowest} to {MAX_CLASSES:,}, not {value!r:.40}")
    return int(number)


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
