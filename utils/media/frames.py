"""Sources as batches of decoded frames, read on threads ahead of the network, in bounded memory."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import get_args

from utils.console import warn
from utils.errors import UserError
from utils.media.background import run_ahead
from utils.media.images import Header, read_header, read_image
from utils.media.sources import Kind, Source
from utils.media.streams import read_streams
from utils.media.urls import LiveSourceError, fetched
from utils.media.video import Frame, VideoReader

BATCH_FRAMES, BATCH_BYTES = 8, 32 << 20  # a batch ends at either
MAX_IMAGE_DOWNLOAD, MAX_VIDEO_DOWNLOAD = 256 << 20, 8 << 30  # bytes
READ_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 8)


class FrameReader:
    """Takes every `stride`th frame of videos and streams. A source that fails goes to `report`, and the rest go on."""

    def __init__(self, stride: int, pixel_scale: float | None, report: Callable[[UserError], None]) -> None:
        self.stride, self.pixel_scale, self.report = stride, pixel_scale, report
        self.multipage = 0  # images of which only the first page was read
        self._streams: list[Source] = []

    def batches(self, sources: Sequence[Source]) -> Generator[list[Frame], None, None]:
        """All images, then each video, then all streams at once."""
        images, videos, self._streams = ([one for one in sources if one.kind == kind] for kind in get_args(Kind))
        with closing(run_ahead((partial(self._still, one) for one in images), READ_THREADS, BATCH_FRAMES)) as stills:
            yield from _batched(self._readable(images, stills))
        for source in videos:
            try:
                yield from _video_batches(source, self.stride)
            except UserError as error:
                self._failed(source, error)
        yield from read_streams(self._streams, self.stride, self.report)

    def _still(self, source: Source) -> tuple[Frame, Header] | UserError:
        try:
            with _on_disk(source, MAX_IMAGE_DOWNLOAD) as path:
                header = read_header(path)
                return Frame(source, read_image(path, size=header.size, pixel_scale=self.pixel_scale)), header
        except UserError as error:
            return error

    def _readable(self, sources: list[Source], stills: Iterable[tuple[Frame, Header] | UserError]) -> Iterator[Frame]:
        for source, still in zip(sources, stills, strict=True):
            if isinstance(still, UserError):
                self._failed(source, still)
            else:
                self.multipage += still[1].multipage
                yield still[0]

    def _failed(self, source: Source, error: UserError) -> None:
        if isinstance(error, LiveSourceError):  # cameras serve their streams under names such as video.jpg
            name = source.name if source.kind == "video" else PurePath(f"{source.name}.mp4")
            self._streams.append(replace(source, kind="stream", name=name))
        else:
            self.report(error)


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
