"""The one way in: read a dataset's headers and labels, and refuse it with all its faults before any work starts."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from utils.console import progress, say, warn
from utils.datasets.coco import CocoFile, category_ids
from utils.datasets.description import Description, Source, read_description
from utils.datasets.faults import Faults, MissingError
from utils.datasets.locations import Locator
from utils.datasets.provision import provide
from utils.datasets.regions import Catalogue, ClassNames, Item, Labels, RegionTable
from utils.datasets.sources import catalogue_source
from utils.datasets.split import Dataset, Split
from utils.datasets.summary import summarise_split
from utils.errors import UserError
from utils.media.images import image_size
from utils.media.listing import common_folder
from utils.wording import counted, listed

SINGLE_CLASS_NAME = "item"
CHUNK = 256  # images between two looks at the clock
THREADS = 8

REPEATS_KEPT = "repeated images kept, so drawn more often"
REPEATS_DROPPED = "repeated images dropped"
SHARED_LABELS = "images that share a label file with another"


def load_dataset(
    data: str | Path,
    splits: Sequence[str],
    *,
    optional: Sequence[str] = (),
    single_cls: bool = False,
    skip_bad: bool = False,
    needs_labels: bool = True,
) -> Dataset:
    """Read the `splits`, and those of `optional` that are described, present and labelled."""
    description = read_description(data)
    for name in splits:
        if name not in description.splits:
            similar = [key for key in description.other_keys if key.lower().startswith(name)]  # valid, Train, test-dev
            hint = f" Rename '{similar[0]}' if that is the one" if similar else ""
            raise UserError(f"{description.file}: there is no '{name}' split.{hint}")
    scan = _Scan(description, provide(description, splits), single_cls)
    found = {}
    for name in dict.fromkeys([*splits, *(name for name in optional if name in description.splits)]):
        try:
            found[name] = scan.read_split(name, needs_labels)
        except MissingError as error:
            if name in splits:
                scan.faults.fatal.append(str(error))
            else:
                warn(f"going on without the {name} split. {error}")
        except UserError as error:
            scan.faults.fatal.append(str(error))
    skipped = scan.faults.settle(description.file, skip_bad)

    names = scan.classes.names
    if single_cls and len(names) > 1:
        names, ids = [SINGLE_CLASS_NAME], [0]
    else:  # results are written for the splits that are scored, so their ids come first
        ids = category_ids(names, scan.coco_files(sorted(found, key=lambda name: name == "train")))
    dataset = Dataset(description.file, names, ids, scan.with_strays(found), skipped)
    for name, split in dataset.splits.items():
        say(summarise_split(name, split))
    for warning in dict.fromkeys(text for catalogue in scan.catalogues.values() for text in catalogue.warnings):
        warn(warning)
    if skipped:
        warn(f"going on without the images that have {counted(len(skipped), 'fault')}:\n{listed(skipped)}")
    return dataset


class _Scan:
    """One reading of a description. Whatever two splits have in common is read once."""

    def __init__(self, description: Description, locator: Locator, single_cls: bool) -> None:
        self.description = description
        self.locator = locator
        self.open_coco = cache(CocoFile)
        self.classes = ClassNames(description.class_names(self.open_coco), single_cls)
        self.faults = Faults()
        self.catalogues: dict[Source, Catalogue] = {}
        self._splits: dict[tuple[tuple[Source, ...], int], Split] = {}

    def read_split(self, name: str, needs_labels: bool) -> Split:
        sources = self.description.splits[name]
        items = [item for source in sources for item in self._catalogue(source).items]
        items, notes = _settle_repeats(items, self.faults, keep=name == "train")
        key = sources, len(items)
        if key not in self._splits:
            self._splits[key] = _read_items(items, name, self.faults)
        split = self._splits[key]
        if not len(split.classes) and (needs_labels or not len(split)):
            file, advice = self.description.file, self.catalogues[sources[0]].no_labels
            if len(split) < len(items):
                raise UserError(f"{file}: without its faulty images, '{name}' has no labels left")
            raise MissingError(f"{file}: no image of '{name}' has a label. {advice}")
        return replace(split, mended=split.mended | notes)

    def _catalogue(self, source: Source) -> Catalogue:
        if source not in self.catalogues:
            self.catalogues[source] = catalogue_source(source, self.locator, self.classes, self.open_coco, self.faults)
        return self.catalogues[source]

    def coco_files(self, splits: Sequence[str]) -> list[CocoFile]:
        sources = [source for name in splits for source in self.description.splits[name]]
        return [self.open_coco(self.locator.require(source.coco_file)) for source in sources if source.coco_file]

    def with_strays(self, splits: dict[str, Split]) -> dict[str, Split]:
        """Add each split's orphans and unlisted images. Splits may share a folder, so what one uses is no stray."""
        catalogues = [*self.catalogues.values(), *self._unread_neighbours()]
        used = {file for part in catalogues for item in part.items for file in (item.image, item.origin)}
        completed = {}
        for name, split in splits.items():
            parts = [self.catalogues[source] for source in self.description.splits[name]]
            orphans = sorted({file for part in parts for file in part.orphans} - used)
            unlisted = sorted({file for part in parts for file in part.unlisted} - used)
            completed[name] = replace(split, orphans=orphans, unlisted=unlisted)
        return completed

    def _unread_neighbours(self) -> Iterator[Catalogue]:
        """Of the splits that were not asked for, the sources that share a place with one that has strays."""

        def places(source: Source) -> set[Path | None]:
            return {self.locator.find(entry) for entry in (source.images, source.annotations) if entry}

        with_strays = [source for source, part in self.catalogues.items() if part.orphans or part.unlisted]
        shared = {place for source in with_strays for place in places(source)}
        for sources in self.description.splits.values():
            for source in sources:
                if source not in self.catalogues and places(source) & shared:
                    with suppress(UserError):  # their faults are no concern of this command
                        yield catalogue_source(source, self.locator, self.classes, self.open_coco, Faults())


def _settle_repeats(items: list[Item], faults: Faults, *, keep: bool) -> tuple[list[Item], dict[str, int]]:
    """Listing an image twice is a known way to train on it more, but would count it twice in a score."""
    first: dict[str, Item] = {}
    disputed = set()
    for item in items:
        if (other := first.setdefault(item.image, item).origin) != item.origin:
            origins = " and ".join(origin or "no label file" for origin in (other, item.origin))
            faults.of_images.append(f"{item.image}: it stands twice in a split, with {origins}")
            disputed.add(item.image)
    origins_used = [item.origin for item in first.values() if item.origin]
    notes = {
        REPEATS_KEPT if keep else REPEATS_DROPPED: len(items) - len(first) - len(disputed),
        SHARED_LABELS: len(origins_used) - len(set(origins_used)),
    }
    settled = [item for item in (items if keep else first.values()) if item.image not in disputed]
    return settled, {phrase: count for phrase, count in notes.items() if count}


def _read_items(items: list[Item], name: str, faults: Faults) -> Split:
    kept, sizes, table = [], [], RegionTable()
    results = progress(_inspect_all(items), f"Reading {name}", total=len(items), unit=" images")
    for item, (size, labels) in zip(items, results, strict=True):
        if labels.faults:
            faults.of_images += labels.faults
        else:
            kept.append(item)
            sizes.append(size)
            table.add(labels)
    size_array = np.array(sizes, dtype=np.int32).reshape(-1, 2)
    arrays = table.finish(size_array)
    return Split(
        files=[item.image for item in kept],
        sizes=size_array,
        image_ids=_distinct_ids(kept),
        unlabelled=[item.image for item in kept if not item.origin],
        mended=dict(+table.mended),
        **arrays,  # type: ignore[arg-type]
    )


def _inspect(item: Item) -> tuple[tuple[int, int], Labels]:
    try:
        size = image_size(item.image)
        return size, item.read(item.origin, size) if item.origin else Labels()
    except UserError as error:
        return (0, 0), Labels(faults=[str(error)])


def _inspect_all(items: list[Item]) -> Iterator[tuple[tuple[int, int], Labels]]:
    """In order. Threads hide a slow disk, but only fight over the interpreter where the files are in memory."""
    waited_for_disk = False
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), CHUNK):
            # Now and then a chunk goes without threads, to see whether they are still needed.
            threaded = waited_for_disk and start // CHUNK % 32 > 0
            clock, work = time.perf_counter(), time.thread_time()
            results = list((pool.map if threaded else map)(_inspect, items[start : start + CHUNK]))
            waited_for_disk = threaded or time.perf_counter() - clock > 4 * (time.thread_time() - work)
            yield from results


def _distinct_ids(items: list[Item]) -> list[int | str]:
    """Images whose ids clash are named by their paths instead, and repeats of one image are numbered."""
    counts = Counter(item.id for item in items)
    if len(counts) == len(items):
        return [item.id for item in items]
    start = len(common_folder(item.image for item in items))
    ids: dict[int | str, None] = {}
    repeats: Counter[int | str] = Counter()
    for item in items:
        id = name = item.id if counts[item.id] == 1 else item.image[start:].replace(os.sep, "/")
        while id in ids:
            repeats[name] += 1
            id = f"{name}#{repeats[name] + 1}"
        ids[id] = None
    return list(ids)
