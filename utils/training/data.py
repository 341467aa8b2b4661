"""What training reads from disk, loaded once for any number of runs."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from utils.datasets.scan import load_dataset
from utils.datasets.split import Dataset
from utils.errors import UserError
from utils.loading.store import Cache, ImageStore
from utils.options.train import RunSettings
from utils.training.ranks import ranks_here

AUTOMATIC_CACHE_BYTES = 10**9


@dataclass
class TrainingData:
    dataset: Dataset
    cache: Cache | None
    workers: int
    _stores: dict[int, ImageStore] = field(default_factory=dict)

    @classmethod
    def load(cls, options: RunSettings, optional_splits: Sequence[str] = ()) -> Self:
        dataset = load_dataset(
            options.data,
            ["train", "val"],
            optional=optional_splits,
            single_cls=options.single_cls,
            skip_bad=options.skip_bad,
        )
        if not dataset.splits["train"].ordinary.any():
            raise UserError(f"{dataset.description}: the training images have no objects to learn")
        return cls(dataset, options.cache, min(options.workers, os.cpu_count() or 1))

    def images(self, imgsz: int) -> ImageStore:
        """The training images, decoded by now unless they are not to be kept."""
        if imgsz not in self._stores:
            store = ImageStore(self.dataset.splits["train"], imgsz)
            if self.keeps_in_memory(imgsz):
                store.keep("ram", self.workers)
            else:
                automatic = self.cache is None and store.gains_from_scratch(ranks_here())
                store.keep("scratch" if automatic else self.cache or "none", self.workers)
            self._stores[imgsz] = store
        return self._stores[imgsz]

    def keeps_in_memory(self, imgsz: int) -> bool:
        count = len(self.dataset.splits["train"]) + len(self.dataset.splits["val"])
        return self.cache == "ram" or (self.cache is None and count * imgsz**2 * 3 < AUTOMATIC_CACHE_BYTES)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the classes, the labels and the images' sizes, but not when the dataset moves."""
        digest = hashlib.sha256(ascii(self.dataset.names).encode())
        for name in ("train", "val"):
            split = self.dataset.splits[name]
            for array in split.sizes, split.starts, split.classes, split.boxes, split.ordinary, split.points:
                digest.update(array.tobytes())
        return digest.hexdigest()
