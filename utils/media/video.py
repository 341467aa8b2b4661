"""Reading frames from a video, a stream or a camera, and writing them to an MP4 file."""

import os
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from utils.boxes import resize
from utils.errors import UserError
from utils.media.sources import Source
from utils.media.urls import TIMEOUT_SECONDS

DEFAULT_RATE, MAX_RATE = 30.0, 1000.0  # frames a second; cameras often report none, or their clock's 90,000


@dataclass(frozen=True, eq=False)
class Frame:
    source: Source
    image: np.ndarray
    number: int | None = None  # in its video or stream, counted from 1
    rate: float = 0.0  # that video's frames a second

    @property
    def stem(self) -> str:
        """What its labels and crops are named by."""
        return self.source.stem if self.number is None else f"{self.source.stem}_{self.number}"


class VideoReader:
    """Reads frames 1, 1 + stride, ... of `source`, from `path` where it is on disk."""

    def __init__(self, source: Source, stride: int, path: Path | None = None) -> None:
        self.source, self.stride, self.position = source, stride, 0
        self._capture = _open(source.location if path is None else path)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # phone videos; not the default in every release
        self.length = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)  # 0 where it is live
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self._rate = rate if 0 < rate <= MAX_RATE else DEFAULT_RATE

    def read(self) -> Frame | None:
        """None at the end."""
        while self._capture.grab():
            self.position += 1
            if (self.position - 1) % self.stride == 0:
                is_decoded, image = self._capture.retrieve()
                if not is_decoded:
                    raise UserError(f"{self.source.shown}: frame {self.position} cannot be decoded")
                return Frame(self.source, cv2.cvtColor(image, cv2.COLOR_BGR2RGB), self.position, self._rate)
        if not self.position:
            advice = (
                ". Check the address, the password and the connection" if isinstance(self.source.location, str) else ""
            )
            raise UserError(f"{self.source.shown}: no video can be read from this{advice}")
        return None

    def close(self) -> None:
        self._capture.release()


def _open(location: Path | str | int) -> cv2.VideoCapture:
    """Only FFmpeg is asked: OpenCV's other readers print the URL that they fail on."""
    if isinstance(location, int):
        return cv2.VideoCapture(location)
    if isinstance(location, Path):
        return cv2.VideoCapture(_native(location), cv2.CAP_FFMPEG)
    limits = (
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
        TIMEOUT_SECONDS * 1000,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC,
        TIMEOUT_SECONDS * 1000,
    )
    return cv2.VideoCapture(location, cv2.CAP_FFMPEG, limits)


def _native(path: Path) -> str:
    """Absolute, or FFmpeg would take the `a:` of `a:b.mp4` for a protocol."""
    name = os.fspath(path.absolute())
    if (printable := name.encode(errors="backslashreplace").decode()) != name:  # OpenCV would crash
        raise UserError(f"{printable}: the path of a video must be UTF-8. Rename it")
    return name


def _storable_rate(rate: float) -> float:
    """OpenCV writes a rate as a decimal fraction, and MPEG-4 has 16 bits for its numerator: 119.937 does not fit."""
    decimals = next(decimals for decimals in (3, 2, 1) if round(rate * 10**decimals) < 1 << 16)
    return max(round(rate, decimals), 0.01)


class VideoWriter:
    """Writes every `stride`th frame at that share of the rate, so that the video lasts as long as its source."""

    def __init__(self, path: Path, first: Frame, stride: int) -> None:
        height, width = first.image.shape[:2]
        self.path, self.stride, self.written, self._start = path, stride, 0, first.number or 1
        self.size = height + height % 2, width + width % 2  # the codec needs even sides
        codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), _storable_rate(first.rate / stride)
        self._writer = cv2.VideoWriter(_native(path), cv2.CAP_FFMPEG, codec, rate, self.size[::-1])
        if not self._writer.isOpened():
            raise UserError(f"{path}: cannot write a video of {width}x{height} at {rate:g} frames a second")

    def write(self, picture: np.ndarray, number: int) -> None:
        """The picture also replaces the frames that a live stream dropped before it."""
        image = cv2.cvtColor(resize(picture, self.size), cv2.COLOR_RGB2BGR)
        while self.written <= (number - self._start) // self.stride:
            self._writer.write(image)
            self.written += 1

    def close(self) -> None:
        """OpenCV is silent about a full disk, so the file is opened again and its frames are counted."""
        self._writer.release()
        written = _open(self.path)
        count = written.get(cv2.CAP_PROP_FRAME_COUNT)
        written.release()
        if count < self.written:
            raise UserError(f"{self.path}: the video could not be written in full. Is the disk full?")
