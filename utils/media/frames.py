"""Sources as batches of decoded frames, read on threads ahead of the network, in bounded memory."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from utils.console import warn
from utils.errors import UserError
from utils.media.background import run_ahead
from utils.media.images import read_image
from utils.media.sources import Source
from utils.media.streams import read_streams
from utils.media.urls import fetched
from utils.media.video import Frame, VideoReader

BATCH_FRAMES, BATCH_BYTES = 8, 32 << 20  # a batch ends at either
MAX_IMAGE_DOWNLOAD, MAX_VIDEO_DOWNLOAD = 256 << 20, 8 << 30  # bytes

Report = Callable[[UserError], None]


def read_batches(sources: Sequence[Source], stride: int, report: Report) -> Generator[list[Frame], None, None]:
    """All images, then each video, then all streams at once. A source that fails is reported, and the rest go on."""
    images, videos, streams = ([one for one in sources if one.kind == kind] for kind in ("image", "video", "stream"))
    threads = min(max((os.cpu_count() or 1) // 2, 1), 8)
    with closing(run_ahead((partial(_still, source) for source in images), threads, BATCH_FRAMES)) as stills:
        yield from _batched(_sound(stills, report))
    for source in videos:
        try:
            yield from _video_batches(source, stride)
        except UserError as error:
            report(error)
    yield from read_streams(streams, stride, report)


def read_still(source: Source) -> np.ndarray:
    with _on_disk(source, MAX_IMAGE_DOWNLOAD) as path:
        return read_image(path)


def _still(source: Source) -> Frame | UserError:
    try:
        return Frame(source, read_still(source))
    except UserError as error:
        return error


def _sound(stills: Iterable[Frame | UserError], report: Report) -> Iterator[Frame]:
    for still in stills:
        if isinstance(still, UserError):
            report(still)
        else:
            yield still


def _video_batches(source: Source, stride: int) -> Iterator[list[Frame]]:
    with ExitStack() as stack:
        path = stack.enter_context(_on_disk(source, MAX_VIDEO_DOWNLOAD))
        reader = stack.enter_context(closing(VideoReader(source, stride, path)))
        frames = stack.enter_context(closing(run_ahead(itertools.repeat(reader.read), 1, BATCH_FRAMES)))
        yield from _batched(iter(frames.__next__, None))
    if reader.position < 0.9 * reader.length:  # some containers only estimate their length
        warn(f"{source.shown}: only {reader.position} of its {reader.length} frames could be read")


@contextmanager
def _on_disk(source: Source, max_bytes: int) -> Iterator[Path]:
    if isinstance(source.location, Path):
        yield source.location
    else:
        with fetched(str(source.location), source.shown, max_bytes) as path:
            yield path


def _batched(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    batch: list[Frame] = []
    for frame in frames:
        batch.append(frame)
        if len(batch) == BATCH_FRAMES or sum(one.image.nbytes for one in batch) >= BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch
