"""A split's images at training size, decoded on demand or once for all."""

import hashlib
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
from filelock import FileLock

from utils.boxes import fitted_size, resize
from utils.console import progress
from utils.datasets.split import Split
from utils.errors import UserError
from utils.files import cache_folder, replacing
from utils.media.images import read_image

Cache = Literal["ram", "disk", "scratch", "none"]


class ImageStore:
    """`store[i]` is image i with its long side at `imgsz`: the same pixels wherever they are kept. Read only."""

    def __init__(self, split: Split, imgsz: int) -> None:
        self.split, self.imgsz = split, imgsz
        self.sizes = [fitted_size(split.size(index), (imgsz, imgsz)) for index in range(len(split))]
        self._starts = np.cumsum([0, *(height * width * 3 for height, width in self.sizes)])
        self._pixels: np.ndarray | None = None  # all images end to end, which forked workers share

    def __getitem__(self, index: int) -> np.ndarray:
        return self._decode(index) if self._pixels is None else self._slot(self._pixels, index)

    @property
    def nbytes(self) -> int:
        return int(self._starts[-1])

    def keep(self, cache: Cache, workers: int) -> None:
        """Decode every image now, into memory, a file of the cache folder, or one that ends with the process."""
        if cache == "ram":
            self._require_room(psutil.virtual_memory().available, "memory", "--cache disk")
            self._pixels = self._fill(np.empty(self.nbytes, np.uint8), workers)
        elif cache == "disk":
            self._pixels = np.asarray(np.memmap(self._cache_file(workers), np.uint8, "r", shape=self.nbytes))
        elif cache == "scratch":
            with tempfile.TemporaryFile() as file:
                self._pixels = self._fill(np.asarray(np.memmap(file, np.uint8, "w+", shape=self.nbytes)), workers)

    def gains_from_scratch(self, processes: int) -> bool:
        """Whether a file of pixels for each of the `processes` has room, and is surely faster than decoding.

        It is where the system can keep it in memory, or where it is smaller than the images' own files. Unlike an
        array, a mapped file cannot take a container past its memory limit.
        """
        total = self.nbytes * processes
        if total > shutil.disk_usage(tempfile.gettempdir()).free / 4:
            return False
        return total < psutil.virtual_memory().available / 2 or total < sum(map(os.path.getsize, self.split.files))

    def _decode(self, index: int) -> np.ndarray:
        size = self.sizes[index]
        return resize(read_image(self.split.files[index], size, self.split.size(index)), size)

    def _slot(self, pixels: np.ndarray, index: int) -> np.ndarray:
        return pixels[self._starts[index] : self._starts[index + 1]].reshape(*self.sizes[index], 3)

    def _fill(self, pixels: np.ndarray, workers: int) -> np.ndarray:
        def decode_into_slot(index: int) -> None:
            self._slot(pixels, index)[:] = self._decode(index)

        with ThreadPoolExecutor(max(workers, 1)) as pool:
            decoded = pool.map(decode_into_slot, range(len(self.sizes)))
            for _ in progress(decoded, "Decoding images", total=len(self.sizes)):
                pass
        return pixels

    def _cache_file(self, workers: int) -> Path:
        """Raw pixels, named by the images' paths and then by their state, so that an edit makes a new file."""
        states = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, self.split.files)]
        folder = cache_folder() / "images" / _digest((self.split.files, self.imgsz))
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / _digest(states)
        with FileLock(folder.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != self.nbytes:
                for outdated in folder.iterdir():
                    outdated.unlink()
                self._require_room(shutil.disk_usage(folder).free, str(folder), "--cache none")
                with replacing(path) as partial:
                    self._fill(np.memmap(partial, np.uint8, "w+", shape=self.nbytes), workers)
        return path

    def _require_room(self, free: int, place: str, alternative: str) -> None:
        if self.nbytes > 0.9 * free:
            raise UserError(
                f"The decoded images take {self.nbytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free in {place}. "
                f"Use {alternative}"
            )


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
