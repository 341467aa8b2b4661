"""What all runs of a study have in common, and so what must not change while it lasts."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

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

# Any option that is not listed here is a condition, so one that is added to the trainer is guarded by default.
_WITHOUT_EFFECT = {"device", "workers", "cache", "project", "name", "noplots", "nosave", "save_period", *TRACKERS}
_OF_THE_ARMS = {"losses", "seeds", "hyp", "set", "label_smoothing"}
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
        settings = options.model_dump(mode="json", exclude=_WITHOUT_EFFECT | _OF_THE_ARMS | _BY_CONTENT)
        return cls(settings=settings, contents=contents)

    def changes_since(self, before: Self) -> list[str]:
        changes = describe_changes(before.settings, self.settings, flag_of)
        return changes + [f"{name} changed" for name in changed_keys(before.contents, self.contents)]


def model_digests(options: RunSettings) -> dict[str, str]:
    """Of the files that each run reads anew."""
    digests = {}
    if options.weights:
        digests["the starting weights (--weights)"] = file_digest(find_weights(options.weights))
    if options.cfg:
        architecture = read_model_yaml(options.cfg)[0]
        digests["the architecture (--cfg)"] = _digest(ascii(sorted(architecture.items())).encode())
    return digests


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
