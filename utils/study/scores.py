"""What a study keeps of each finished run."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

METRIC_TITLES = {
    "map": "mAP50-95",
    "map50": "mAP50",
    "map75": "mAP75",
    "map75_95": "mAP75-95",
    "map_small": "Small",
    "map_medium": "Medium",
    "map_large": "Large",
}
# The verdict rests on this one figure. A verdict on whichever of fourteen looks best would often be noise.
VERDICT_SPLIT, VERDICT_METRIC = "val", "map"
VERDICT_TITLE = f"{METRIC_TITLES[VERDICT_METRIC]} on {VERDICT_SPLIT}"
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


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
