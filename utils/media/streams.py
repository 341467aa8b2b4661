"""Several live sources at once. Detection that cannot keep up drops the oldest frames, and so stays current."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from utils.console import say
from utils.errors import UserError
from utils.media.sources import Source
from utils.media.video import Frame, VideoReader
from utils.wording import counted

BUFFER_FRAMES = 32  # for each stream: about a second


class _Stream(threading.Thread):
    """Fills `frames` from one source. All streams share the condition `changed`, which guards their state."""

    def __init__(self, source: Source, stride: int, changed: threading.Condition) -> None:
        super().__init__(name="stream")
        self.source, self.stride, self.changed = source, stride, changed
        self.frames: deque[Frame] = deque(maxlen=BUFFER_FRAMES)
        self.received, self.dropped = 0, 0
        self.stopping, self.ended = False, False
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            with closing(VideoReader(self.source, self.stride)) as reader:
                while not self.stopping and (frame := reader.read()):
                    self._offer(frame, can_wait=reader.length > 0)
        except Exception as error:  # handed to the main thread
            self.error = error
        finally:
            with self.changed:
                self.ended = True
                self.changed.notify_all()

    def _offer(self, frame: Frame, can_wait: bool) -> None:
        """A recording, which is a source of known length, loses no frame."""
        with self.changed:
            self.changed.wait_for(lambda: not can_wait or self.stopping or len(self.frames) < BUFFER_FRAMES)
            self.received += 1
            self.dropped += len(self.frames) == BUFFER_FRAMES
            self.frames.append(frame)
            self.changed.notify_all()


def read_streams(sources: Sequence[Source], stride: int, report: Callable[[UserError], None]) -> Iterator[list[Frame]]:
    """Batches of the next frame from each stream that has one, until all streams have ended."""
    changed = threading.Condition()
    streams = [_Stream(source, stride, changed) for source in sources]
    try:
        for stream in streams:
            stream.start()
        while streams:
            with changed:
                changed.wait_for(lambda: any(stream.frames or stream.ended for stream in streams), timeout=1)
                over = [stream for stream in streams if stream.ended and not stream.frames]
                batch = [stream.frames.popleft() for stream in streams if stream.frames]
                changed.notify_all()
            for stream in over:
                streams.remove(stream)
                _announce_end(stream, report)
            if batch:
                yield batch
    finally:
        with changed:  # each thread ends after its current read, and the interpreter waits for that
            for stream in streams:
                stream.stopping = True
            changed.notify_all()


def _announce_end(stream: _Stream, report: Callable[[UserError], None]) -> None:
    if isinstance(stream.error, UserError):
        report(stream.error)
    elif stream.error:
        raise stream.error
    else:
        dropped = f", of which {stream.dropped} were dropped to keep up" if stream.dropped else ""
        say(f"{stream.source.shown}: the stream ended after {counted(stream.received, 'frame')}{dropped}")
