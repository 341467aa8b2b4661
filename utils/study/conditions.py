"""What all runs of a study have in common, and so what must not change while it lasts."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from pydantic import BaseModel

from models.edits import read_model_yaml
from utils.changes import changed_keys, describe_changes
from utils.checkpoints.loading import find_weights
from utils.console import progress
from utils.datasets.overlap import file_digest
from utils.datasets.split import Dataset, Split
from utils.options.base import flag_of
from utils.options.compare import CompareOptions
from utils.options.train import RunSettings
from utils.trackers import TRACKERS
from utils.training.setup import continuing

# Any option that is not listed here is a condition, so one that is added to the trainer is guarded by default.
_WITHOUT_EFFECT = {"device", "workers", "cache", "project", "name", "noplots", "nosave", "save_period", *TRACKERS}
_OF_THE_CALL = {"seeds", "minutes", "margin", "jobs", "cluster"}
_OF_THE_ARMS = {"losses", "design", "hyp", "set", "label_smoothing"}
_BY_CONTENT = {"weights", "cfg", "data", "skip_bad"}


class Conditions(BaseModel):
    settings: dict[str, Any]
    contents: dict[str, str]  # digests, by what they are of. Paths are no part of them, so files may move

    @classmethod
    def of(cls, options: CompareOptions, dataset: Dataset) -> Self:
        contents = model_digests(options) | {"the class names": _digest(ascii(dataset.names).encode())}
        for name, split in dataset.splits.items():
            contents[f"the {name} labels"] = _labels_digest(split)
            contents[f"the {name} images"] = _images_digest(split, options.workers)
        free = _WITHOUT_EFFECT | _OF_THE_CALL | _OF_THE_ARMS | _BY_CONTENT
        return cls(settings=options.model_dump(mode="json", exclude=free), contents=contents)

    def changes_since(self, before: Self) -> list[str]:
        """An option that is newer than the study was at its default."""
        defaults = CompareOptions.model_construct().model_dump(mode="json", include=set(self.settings))
        changes = describe_changes(defaults | before.settings, self.settings, flag_of)
        return changes + [f"{name} changed" for name in changed_keys(before.contents, self.contents)]


def settled(options: CompareOptions, stored: Conditions | None, device: torch.device) -> CompareOptions:
    """With a value for each condition that was left open: the one that the study began with, or else the default."""
    # --image-weights learns from each validation. Otherwise longer runs get more points, for a smaller share of time.
    period = 1 if options.image_weights else math.isqrt(options.epochs)
    values = {"score_on": "val", "nms": "vote", "val_period": period} | (stored.settings if stored else {})
    left_open = [name for name in ("score_on", "nms", "val_period") if getattr(options, name) is None]
    options = options.model_copy(update={name: values[name] for name in left_open})
    return continuing(options, stored.settings if stored else None, device)


def model_digests(options: RunSettings) -> dict[str, str]:
    """Of the files that each run reads anew."""
    digests = {
        "the starting weights (--weights)": weights_digest(options.weights),
        "the architecture (--cfg)": architecture_digest(options.cfg),
    }
    return {name: digest for name, digest in digests.items() if digest}


def weights_digest(weights: str) -> str:
    return file_digest(find_weights(weights)) if weights else ""


def architecture_digest(cfg: str | dict[str, Any]) -> str:
    """Of the resolved values, so that neither comments nor the way to them count."""
    if not cfg:
        return ""
    values = cfg if isinstance(cfg, dict) else read_model_yaml(cfg)[0]
    return _digest(ascii(sorted(values.items())).encode())


def _labels_digest(split: Split) -> str:
    regions = split.classes, split.boxes, split.areas, split.crowd, split.difficult
    return _digest(*(array.tobytes() for array in (split.starts, *regions, split.point_starts, split.points)))


def _images_digest(split: Split, workers: int) -> str:
    """Of the files' bytes, in order: dates change with every copy, and sizes miss an edit."""
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        digests = progress(pool.map(file_digest, split.files), "Fingerprinting images", total=len(split))
        return _digest(*(digest.encode() for digest in digests))


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()
