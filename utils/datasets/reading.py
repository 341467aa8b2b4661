"""Opening each image of a split and its labels, and gathering them into flat arrays."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from utils.console import progress
from utils.datasets.faults import Faults
from utils.datasets.regions import Item, Labels, RegionTable
from utils.datasets.split import Split
from utils.errors import UserError
from utils.media.images import FIRST_PAGE_ONLY, Header, read_header, read_image, read_pixel_scale
from utils.media.listing import common_folder

CHUNK = 256  # images that are timed together
THREADS = 8
SCALE_SAMPLE = 32  # images from which a pixel scale is taken


class ReadSplit(NamedTuple):
    split: Split
    checksums: dict[str, int]  # by path
    deep: list[str]  # the images with more than 8 bits


def read_items(items: list[Item], name: str, faults: Faults, *, decode: bool) -> ReadSplit:
    kept, sizes, checksums, deep, table = [], [], {}, [], RegionTable()
    results = progress(_inspect_all(items, decode), f"Reading {name}", total=len(items), unit=" images")
    for item, (header, labels) in zip(items, results, strict=True):
        if header is None or labels.faults:
            faults.of_images += labels.faults
            continue
        kept.append(item)
        sizes.append(header.size)
        checksums[item.image] = header.checksum
        table.add(labels)
        if header.deep:
            deep.append(item.image)
        if header.multipage:
            table.notes[FIRST_PAGE_ONLY] += 1
    size_array = np.array(sizes, dtype=np.int32).reshape(-1, 2)
    arrays = table.finish(size_array)
    split = Split(
        files=[item.image for item in kept],
        sizes=size_array,
        image_ids=_distinct_ids(kept),
        unlabelled=[item.image for item in kept if not item.origin],
        notes=dict(+table.notes),
        **arrays,  # type: ignore[arg-type]
    )
    return ReadSplit(split, checksums, deep)


def common_pixel_scale(files: list[str]) -> float | None:
    """The scale that holds 95% of a sample of these images, so that a few odd ones do not darken all the others."""
    scales = []
    for file in files[:: max(-(-len(files) // SCALE_SAMPLE), 1)]:
        with suppress(UserError):  # damage is reported where the image is needed
            scales.append(read_pixel_scale(file))
    found = [scale for scale in scales if scale]
    return float(np.quantile(found, 0.95, method="nearest")) if found else None


def _inspect(item: Item, decode: bool) -> tuple[Header | None, Labels]:
    try:
        header = read_header(item.image)
        if decode:
            read_image(item.image, at_least=(1, 1), size=header.size)
        return header, item.read(item.origin, header.size) if item.origin else Labels()
    except UserError as error:
        return None, Labels(faults=[str(error)])


def _inspect_all(items: list[Item], decode: bool) -> Iterator[tuple[Header | None, Labels]]:
    """In order. Threads are used only while the disk is slow.

    At 4 ms a file they make the scan three or more times faster. With the files in memory, they nearly double its time.
    """
    inspect, waited_for_disk = partial(_inspect, decode=decode), False
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), CHUNK):
            # Now and then a chunk goes without threads, to see whether they are still needed.
            threaded = decode or (waited_for_disk and start // CHUNK % 32 > 0)
            clock, work = time.perf_counter(), time.thread_time()
            results = list((pool.map if threaded else map)(inspect, items[start : start + CHUNK]))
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
