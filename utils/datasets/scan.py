"""Loading a dataset: read its image headers and labels, and list all its faults before any work starts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.console import say, warn
from utils.datasets.coco import CocoFile, category_ids
from utils.datasets.description import SplitPart, read_description
from utils.datasets.faults import Faults, MissingError
from utils.datasets.holdout import hold_out
from utils.datasets.image_sets import find_images
from utils.datasets.overlap import checksums_of, common_images
from utils.datasets.parts import PartReader
from utils.datasets.provision import provide
from utils.datasets.reading import ReadSplit, common_pixel_scale, read_items
from utils.datasets.regions import Item, PartContents
from utils.datasets.split import Dataset, Split
from utils.datasets.summary import describe_pixel_scale, summarise_split
from utils.errors import UserError
from utils.media.listing import Skipped
from utils.wording import counted, listed

SINGLE_CLASS_NAME = "item"

REPEATS_KEPT = "repeated images kept, so drawn more often"
REPEATS_DROPPED = "repeated images dropped"
LEFT_OUT = "images left out, as they are also in {}"
SHARED_LABELS = "images that share a label file with another"


def load_dataset(
    data: str | Path,
    splits: Sequence[str],
    *,
    optional: Sequence[str] = (),
    single_cls: bool = False,
    skip_bad: bool = False,
    needs_labels: bool = True,
    decode: bool = False,
) -> Dataset:
    """Read the `splits`, and those of `optional` that are described, present and labelled.

    With `decode` or `skip_bad`, every image is decoded too, which finds damage past the header.
    """
    description = read_description(data)
    for name in splits:
        if name not in description.splits:
            similar = [key for key in description.other_keys if key.lower().startswith(name)]  # valid, test-dev
            hint = f" Rename '{similar[0]}' if that is the one" if similar else ""
            raise UserError(f"{description.file}: there is no '{name}' split.{hint}")
    scan = _Scan(PartReader(description, provide(description, splits), single_cls), decode or skip_bad)
    found = {}
    for name in dict.fromkeys([*splits, *(name for name in optional if name in description.splits)]):
        try:
            found[name] = replace(scan.read_split(name, needs_labels), skip_bad=skip_bad)
        except MissingError as error:
            if name in splits:
                scan.faults.fatal.append(str(error))
            else:
                warn(f"going on without the {name} split. {error}")
        except UserError as error:
            scan.faults.fatal.append(str(error))
    skipped = scan.faults.raise_or_skip(description.file, skip_bad)
    found = scan.held_out(found)

    names = scan.part_reader.classes.names
    if single_cls and len(names) > 1:
        names, ids = [SINGLE_CLASS_NAME], [0]
    else:  # results are written for the splits that are scored, so their ids come first
        ids = category_ids(names, scan.coco_files(sorted(found, key=lambda name: name == "train")))
    dataset = Dataset(description.file, names, ids, scan.with_unused_files(found), skipped)
    if "train" in found:
        dataset = scan.without_overlap(dataset)
    else:
        flagged = {name: replace(split, overlaps_train=scan.is_train(name)) for name, split in dataset.splits.items()}
        dataset = replace(dataset, splits=flagged)
    dataset = dataset.with_pixel_scale(common_pixel_scale(scan.read["train" if "train" in found else splits[0]].deep))

    for name, split in dataset.splits.items():
        parts = [scan.contents[part] for part in dict.fromkeys(description.splits[name])]
        places, unread = [part.places for part in parts], Skipped.total_of(part.skipped for part in parts)
        if share := description.shares.get(name):
            places = [f"{share * 100:g}% of the {place}" for place in places]
        say(summarise_split(name, split, places, unread))
    if dataset.pixel_scale and len(splits) > 1:  # val.py prefers the scale of its weights, and prints it itself
        say(describe_pixel_scale(dataset.pixel_scale))
    for warning in dict.fromkeys(text for contents in scan.contents.values() for text in contents.warnings):
        warn(warning)
    if skipped:
        warn(f"going on without the images that have {counted(len(skipped), 'fault')}:\n{listed(skipped)}")
    return dataset


class _Scan:
    """One reading of a description. Whatever two splits have in common is read once."""

    def __init__(self, part_reader: PartReader, decode: bool) -> None:
        self.part_reader, self.decode = part_reader, decode
        self.description, self.locator = part_reader.description, part_reader.locator
        self.faults = Faults()
        self.contents: dict[SplitPart, PartContents] = {}
        self.read: dict[str, ReadSplit] = {}
        self._by_parts: dict[tuple[tuple[SplitPart, ...], int], ReadSplit] = {}

    def read_split(self, name: str, needs_labels: bool) -> Split:
        parts = self.description.splits[name]
        for part in parts:
            if part not in self.contents:
                self.contents[part] = self.part_reader(part, self.faults)
        items = [item for part in parts for item in self.contents[part].items]
        items, notes = _check_repeats(items, self.faults, keep=name == "train" or name in self.description.shares)
        key = parts, len(items)
        if key not in self._by_parts:
            self._by_parts[key] = read_items(items, name, self.faults, decode=self.decode)
        split = self._by_parts[key].split
        if not len(split.classes) and (needs_labels or not len(split)):
            file, advice = self.description.file, self.contents[parts[0]].no_labels
            if len(split) < len(items):
                raise UserError(f"{file}: without its faulty images, '{name}' has no labels left")
            raise MissingError(f"{file}: no image of '{name}' has a label. {advice}")
        self.read[name] = self._by_parts[key]
        notes = sum((Counter(self.contents[part].notes) for part in set(parts)), Counter(notes))
        return self._check_crowds(replace(split, notes=split.notes | notes), name)

    def _check_crowds(self, split: Split, name: str) -> Split:
        """In COCO itself crowd regions are a small share of any class. CVAT marks every brush mask as one."""
        if self.description.iscrowd == "object":
            return replace(split, crowd=np.zeros_like(split.crowd))
        names = self.part_reader.classes.names
        crowds, others = (
            np.bincount(split.classes[rows], minlength=len(names)) for rows in (split.crowd, ~split.crowd)
        )
        for index in () if self.description.iscrowd else np.flatnonzero(crowds > others.clip(1))[:1]:
            raise UserError(
                f"{self.description.file}: {crowds[index]} of the {crowds[index] + others[index]} '{names[index]}' "
                f"labels in '{name}' have iscrowd 1, as CVAT writes for masks. Add 'iscrowd: object' to the YAML to "
                "train on them and score them, or 'iscrowd: ignore' if they are real crowds"
            )
        return split

    def held_out(self, splits: dict[str, Split]) -> dict[str, Split]:
        """Until here, train and the splits that are a share of it all have the same images."""
        shares = self.description.shares
        names = [name for name in splits if shares and (name == "train" or name in shares)]
        if not names:
            return splits
        sides = hold_out(splits[names[0]], shares)
        for name in names:
            checksums = {file: self.read[name].checksums[file] for file in sides[name].files}
            self.read[name] = self.read[name]._replace(checksums=checksums)
        return splits | {name: sides[name] for name in names}

    def coco_files(self, splits: Sequence[str]) -> list[CocoFile]:
        entries = [part.coco_file for part in self.description.parts(splits) if part.coco_file]
        return [self.part_reader.open_coco(self.locator.require(entry)) for entry in entries]

    def with_unused_files(self, splits: dict[str, Split]) -> dict[str, Split]:
        """Add each split's orphans and unlisted images. In a shared folder, other splits' files are not counted."""
        all_contents = [*self.contents.values(), *self._unread_neighbours()]
        used = {file for part in all_contents for item in part.items for file in (item.image, item.origin)}
        completed = {}
        for name, split in splits.items():
            parts = [self.contents[part] for part in self.description.splits[name]]
            orphans = sorted({file for part in parts for file in part.orphans} - used)
            unlisted = sorted({file for part in parts for file in part.unlisted} - used)
            completed[name] = replace(split, orphans=orphans, unlisted=unlisted)
        return completed

    def _unread_neighbours(self) -> Iterator[PartContents]:
        """Of the splits that were not asked for, the parts that share a place with one that has unused files."""
        with_unused = [part for part, contents in self.contents.items() if contents.orphans or contents.unlisted]
        shared = {place for part in with_unused for place in self.part_reader.paths(part)[:2] if place}
        for part in self.description.parts():
            if part not in self.contents and shared.intersection(self.part_reader.paths(part)[:2]):
                with suppress(UserError):  # this command does not use them, so their faults do not matter
                    yield self.part_reader(part, Faults())

    def without_overlap(self, dataset: Dataset) -> Dataset:
        """Leave the images of val and test out of train, unless the YAML asks for them or no label would be left."""
        whole, checksums = dataset.splits["train"], self.read["train"].checksums
        splits, overlap = dict(dataset.splits), {}
        for name in (name for name in ("val", "test") if name not in self.description.shares):
            theirs = self.read[name].checksums if name in self.read else checksums_of(self._files(name, parse=True))
            if copies := common_images(checksums, theirs):
                overlap[name], train = copies, splits["train"]
                rest = train.select(train.indices_without(copies))
                if rest.ordinary.any() and not self._is_named_in_train(name):
                    splits["train"] = replace(rest, notes=rest.notes | {LEFT_OUT.format(name): len(train) - len(rest)})
                elif name in splits:
                    splits[name] = replace(splits[name], overlaps_train=True)
        return replace(dataset, splits=splits, overlap=overlap, whole_train=None if splits["train"] is whole else whole)

    def is_train(self, name: str) -> bool:
        """Whether `without_overlap` would leave this split's images in train. It reads no labels of train."""
        if name in self.description.shares:
            return False
        if self._is_named_in_train(name):
            return True
        files, theirs = sorted(set(self._files("train"))), self.read[name].checksums
        samples = files[:1], files  # the first image nearly always decides it
        return bool(files) and all(len(common_images(checksums_of(some), theirs)) == len(some) for some in samples)

    def _is_named_in_train(self, name: str) -> bool:
        train, other = (set(map(self.part_reader.paths, self.description.parts([split]))) for split in ("train", name))
        return bool(train & other)

    def _files(self, name: str, *, parse: bool = False) -> Iterator[str]:
        """The images of a split that is not read. With `parse`, only those that its COCO file lists."""
        for part in self.description.parts([name]):
            with suppress(UserError):
                if parse and part.coco_file:
                    yield from (item.image for item in self.part_reader(part, Faults()).items)
                else:
                    yield from find_images(part, self.locator, Faults()).chosen


def _check_repeats(items: list[Item], faults: Faults, *, keep: bool) -> tuple[list[Item], dict[str, int]]:
    """Listing an image twice is a known way to train on it more, but would count it twice in a score."""
    first: dict[str, Item] = {}
    conflicting = set()
    for item in items:
        if (other := first.setdefault(item.image, item).origin) != item.origin:
            origins = " and ".join(origin or "no label file" for origin in (other, item.origin))
            faults.of_images.append(f"{item.image}: it is listed twice in a split, with {origins}")
            conflicting.add(item.image)
    origins_used = [item.origin for item in first.values() if item.origin]
    notes = {
        REPEATS_KEPT if keep else REPEATS_DROPPED: len(items) - len(first) - len(conflicting),
        SHARED_LABELS: len(origins_used) - len(set(origins_used)),
    }
    kept = [item for item in (items if keep else first.values()) if item.image not in conflicting]
    return kept, {phrase: count for phrase, count in notes.items() if count}
