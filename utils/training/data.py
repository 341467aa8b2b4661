"""What training reads from disk, loaded once for any number of runs."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torch import distributed

from utils.console import warn
from utils.datasets.fingerprint import fingerprint, inventory, lost_images
from utils.datasets.scan import load_dataset
from utils.datasets.split import Dataset, Split
from utils.errors import UserError
from utils.evaluation.unseen import without_trained_images
from utils.loading.store import ALONE, Cache, ImageStore, Peers
from utils.loading.tiles import tile_split
from utils.options.train import RunSettings
from utils.training.ranks import ranks_here
from utils.wording import counted, listed

AUTOMATIC_CACHE_BYTES = 10**9


@dataclass
class TrainingData:
    dataset: Dataset
    cache: Cache | None
    workers: int
    tile: int | None = None
    cache_folder: Path | None = None  # of the disk cache, in place of the user's
    _stores: dict[int, ImageStore] = field(default_factory=dict)

    @classmethod
    def load(cls, options: RunSettings, optional_splits: Sequence[str] = (), *, resumed: Path | None = None) -> Self:
        """`resumed` is the last.pt of a run that goes on. Its starting weights may be gone by now."""
        dataset = load_dataset(
            options.data,
            ["train", "val"],
            optional=optional_splits,
            single_cls=options.single_cls,
            skip_bad=options.skip_bad,
        )
        if not dataset.splits["train"].ordinary.any():
            raise UserError(f"{dataset.description}: the training images have no objects to learn")
        start = resumed or options.weights
        dataset = without_trained_images(dataset, [str(start)] if start else [])
        return cls(dataset, options.cache, min(options.workers, os.cpu_count() or 1), options.tile)

    @cached_property
    def samples(self) -> Split:
        """What is trained on: the training images, or their tiles."""
        split = self.dataset.splits["train"]
        return tile_split(split, self.tile) if self.tile else split

    def images(self, imgsz: int) -> ImageStore:
        """The training images, decoded by now unless they are not to be kept. All ranks must ask together."""
        if imgsz not in self._stores:
            store, peers = ImageStore(self.samples, imgsz), _peers()
            cache = "ram" if self.keeps_in_memory(imgsz) else self.cache
            if cache is None:
                cache = "scratch" if all(peers.all_gather(store.gains_from_scratch())) else "none"
            store.keep(cache, self.workers, peers, self.cache_folder)
            self._stores[imgsz] = store
        return self._stores[imgsz]

    def keeps_in_memory(self, imgsz: int) -> bool:
        count = len(self.samples) + len(self.dataset.splits["val"])
        return self.cache == "ram" or (self.cache is None and count * imgsz**2 * 3 < AUTOMATIC_CACHE_BYTES)

    @contextmanager
    def shared(self, imgsz: int) -> Iterator[Self]:
        """A copy to send to other processes. Images that are kept go into one file, which ends with the block."""
        store = ImageStore(self.samples, imgsz)
        temporary = self.keeps_in_memory(imgsz) or (self.cache is None and store.gains_from_scratch())
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            copy = replace(self, cache=self.cache or "none", _stores={})
            if temporary:
                copy = replace(copy, cache="disk", cache_folder=Path(folder))
            store.keep(copy.cache or "none", self.workers, folder=copy.cache_folder)
            del store  # Windows cannot delete a file that is mapped
            yield copy

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the classes, the labels and the images' sizes, but not when the dataset moves."""
        return fingerprint(self.dataset)

    @cached_property
    def state(self) -> dict[str, Any]:
        """What last.pt stores of the data, for `resumed`."""
        return {"data": self.fingerprint, "images": inventory(self.dataset), "lost": self.dataset.lost}

    def with_overlap(self) -> Self:
        """With no image left out of train for being in val or test, for work that began with those images."""
        return replace(self, dataset=self.dataset.with_overlap(), _stores={})

    def resumed(self, state: dict[str, Any], pixel_scale: float | None) -> Self:
        """The data as the run of this `state` had it. A few images may be gone; any other change is refused."""
        for data in self, self.with_overlap():
            lost = [] if data.fingerprint == state["data"] else lost_images(state.get("images", {}), data.dataset)
            if lost is None:
                continue
            if lost:
                warn(f"going on without {counted(len(lost), 'image')}:\n{listed(lost)}")
            lost = [*state.get("lost", []), *lost]
            if not lost and pixel_scale == data.dataset.pixel_scale:
                return data
            return replace(data, dataset=replace(data.dataset.with_pixel_scale(pixel_scale), lost=lost), _stores={})
        raise UserError(
            f"The classes, images or labels of {self.dataset.description} have changed since this run began. "
            "To train on the new data, start a new run with its last.pt as --weights"
        )


def _peers() -> Peers:
    if not distributed.is_available() or not distributed.is_initialized() or "LOCAL_RANK" not in os.environ:
        return ALONE

    def all_gather(value: Any) -> list[Any]:
        values = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        return values

    local_rank = int(os.environ["LOCAL_RANK"]) if ranks_here() > 1 else 0
    return Peers(local_rank, ranks_here(), distributed.get_rank() - local_rank, all_gather)
