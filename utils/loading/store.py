"""A split's images at training size, decoded on demand or once for all."""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import psutil
from filelock import FileLock

from utils.boxes import fitted_size, resize
from utils.console import progress, warn
from utils.datasets.split import Split
from utils.errors import UserError
from utils.files import cache_folder, replacing
from utils.loading.tiles import TileSplit

Cache = Literal["ram", "disk", "scratch", "none"]

SHARED_MEMORY = Path("/dev/shm")


class Peers(NamedTuple):
    """The processes of a run that are on this machine. They fill one file together, and all map it."""

    local_rank: int = 0
    processes: int = 1
    first: int = 0  # the global rank of local rank 0
    all_gather: Callable[[Any], list[Any]] = lambda value: [value]  # over the ranks of all machines


ALONE = Peers()


class ImageStore:
    """`store[i]` is image i with its long side at `imgsz`: the same pixels wherever they are kept. Read only."""

    def __init__(self, split: Split, imgsz: int) -> None:
        self.split, self.imgsz = split, imgsz
        self.sizes = [fitted_size(split.size(index), (imgsz, imgsz)) for index in range(len(split))]
        self._starts = np.cumsum([0, *(height * width * 3 for height, width in self.sizes)])
        self._pixels: np.ndarray | None = None  # all images end to end, which forked workers share

    def __getitem__(self, index: int) -> np.ndarray:
        if self._pixels is None:
            return resize(self.split.read_or_skip(index, self.sizes[index]), self.sizes[index])
        return self._slot(self._pixels, index)

    @property
    def nbytes(self) -> int:
        return int(self._starts[-1])

    def keep(self, cache: Cache, workers: int, peers: Peers = ALONE, folder: Path | None = None) -> None:
        """Decode every image now, into memory, a file in `folder` or the cache folder, or a temporary file."""
        if cache == "ram":
            self._require_room(psutil.virtual_memory().available, "memory", "--cache disk")
            if max(peers.all_gather(peers.processes)) == 1:
                pixels = np.empty(self.nbytes, np.uint8)
                self._decode_all(lambda index, image: np.copyto(self._slot(pixels, index), image), workers)
                self._pixels = pixels
            else:  # Docker's shared memory is small, and the system keeps any mapped file in memory if it can
                fits = SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > self.nbytes
                self._keep_temporary(SHARED_MEMORY if fits else None, workers, peers)
        elif cache == "disk":
            self._map(self._cache_file(folder or cache_folder() / "images", workers))
        elif cache == "scratch":
            self._keep_temporary(None, workers, peers)

    def gains_from_scratch(self) -> bool:
        """Whether a temporary file of pixels has room, and is surely faster than decoding.

        It is where the system can keep it in memory, or where it is smaller than the images' own files. Unlike an
        array, a mapped file cannot take a container past its memory limit.
        """
        if self.nbytes > shutil.disk_usage(tempfile.gettempdir()).free / 4:
            return False
        in_memory = self.nbytes < psutil.virtual_memory().available / 2
        return in_memory or self.nbytes < sum(map(os.path.getsize, self.split.files))

    def _slot(self, pixels: np.ndarray, index: int) -> np.ndarray:
        return pixels[self._starts[index] : self._starts[index + 1]].reshape(*self.sizes[index], 3)

    def _map(self, file: Path | BinaryIO) -> None:
        self._pixels = np.asarray(np.memmap(file, np.uint8, "r", shape=self.nbytes))

    def _decode_all(self, put: Callable[[int, np.ndarray], None], workers: int, peers: Peers = ALONE) -> None:
        split = self.split

        def decode(indices: list[int]) -> None:
            tiles = split.read_tiles(indices) if isinstance(split, TileSplit) else None
            for index, image in zip(indices, tiles or (split.read(i, self.sizes[i]) for i in indices), strict=True):
                put(index, resize(image, self.sizes[index]))

        by_file = [list(indices) for _, indices in groupby(range(len(split)), split.files.__getitem__)]
        share = by_file[peers.local_rank :: peers.processes]
        with ThreadPoolExecutor(max(workers, 1)) as pool:
            for _ in progress(pool.map(decode, share), "Decoding images", total=len(share)):
                pass

    def _write(self, file: BinaryIO, workers: int, peers: Peers = ALONE) -> None:
        """Not through a mapping, where a full disk is a bus error instead of an exception."""
        lock = threading.Lock()

        def put(index: int, image: np.ndarray) -> None:
            data = memoryview(image.tobytes())
            with lock:
                file.seek(int(self._starts[index]))
                while data:  # the file has no buffer, and a full disk first shows as a short write
                    data = data[file.write(data) :]

        self._decode_all(put, workers, peers)

    def _keep_temporary(self, folder: Path | None, workers: int, peers: Peers) -> None:
        with _shared_temporary_file(folder, peers) as file:
            failure = None
            try:
                self._write(file, workers, peers)
            except OSError as error:
                failure = f"{folder or tempfile.gettempdir()}: {error.strerror}"
            if failure := next(filter(None, peers.all_gather(failure)), None):
                warn(f"going on without a cache of decoded images, which is slower. {failure}")
            else:
                self._map(file)

    def _cache_file(self, root: Path, workers: int) -> Path:
        """Raw pixels, named by the images' paths and then by their state, so that an edit makes a new file."""
        states = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, self.split.files)]
        folder = root / _digest((self.split.files, self.imgsz))
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / _digest((states, self.split.pixel_scale, self.split.sizes.tolist()))
        with FileLock(folder.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != self.nbytes:
                for outdated in folder.iterdir():
                    outdated.unlink()
                self._require_room(shutil.disk_usage(folder).free, str(folder), "--cache none")
                try:
                    with replacing(path) as partial, partial.open("wb", buffering=0) as file:
                        self._write(file, workers)
                except OSError as error:
                    raise UserError(f"Could not write {path}: {error.strerror}. Use --cache none") from None
        return path

    def _require_room(self, free: int, place: str, alternative: str) -> None:
        if self.nbytes > 0.9 * free:
            raise UserError(
                f"The decoded images take {self.nbytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free in {place}. "
                f"Use {alternative}"
            )


def _shared_temporary_file(folder: Path | None, peers: Peers) -> BinaryIO:
    """One empty file, open in each of the `peers`. It loses its name at once, so even a kill leaves nothing."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | getattr(os, "O_TEMPORARY", 0))  # without which Windows refuses to share it

    with tempfile.NamedTemporaryFile(dir=folder) as own:
        file = open(peers.all_gather(own.name)[peers.first], "r+b", buffering=0, opener=opener)  # noqa: SIM115
        peers.all_gather("opened")
    return file


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
