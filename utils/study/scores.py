"""What a study keeps of each finished run."""

from typing import Literal

from pydantic import BaseModel


class SplitScores(BaseModel):
    """The last epoch's scores on one split."""

    metrics: dict[str, float]  # by the keys of METRIC_TITLES; without the object sizes that the split lacks
    by_iou: list[float]  # mAP at IoU 0.5, 0.55, ..., 0.95
    by_class: dict[int, float]  # AP50-95 of the classes that have labels


class RunScores(BaseModel):
    format: Literal[1] = 1
    device: str  # its kind: cpu, cuda or mps
    by_epoch: dict[int, float]  # the verdict's metric after each validated epoch, counted from 1
    splits: dict[str, SplitScores] = {}  # none where the run diverged
    divergence: str | None = None  # what the trainer said of it
