"""A run's results by epoch. The best epoch and early stopping are derived from them, so they resume with them."""

import csv
from dataclasses import dataclass, field
from pathlib import Path

from utils.evaluation.validation import Validation
from utils.files import replacing

LOSS_PARTS = "box_loss", "obj_loss", "cls_loss"
METRICS = {"precision": "precision", "recall": "recall", "map50": "mAP_0.5", "map": "mAP_0.5:0.95", "map75": "mAP_0.75"}
COLUMNS = [
    "epoch",
    *(f"train/{part}" for part in LOSS_PARTS),
    *(f"metrics/{name}" for name in list(METRICS.values())[:4]),
    *(f"val/{part}" for part in LOSS_PARTS),
    *(f"x/lr{group}" for group in range(3)),
    "metrics/mAP_0.75",  # our additions follow v6.1's columns
    "train/iou",
]

_SHOWN = {
    **{part: f"train/{part}" for part in LOSS_PARTS},
    "IoU": "train/iou",
    **dict(
        zip(("P", "R", "mAP50", "mAP50-95", "mAP75"), (f"metrics/{name}" for name in METRICS.values()), strict=True)
    ),
}
HEADER = "".join(f"{title:>10}" for title in ("Epoch", *_SHOWN))


@dataclass(frozen=True)
class EpochSummary:
    losses: list[float]  # box, obj, cls: means over the batches
    iou: float  # mean plain IoU of the matched boxes, which unlike the box loss compares across loss types
    rates: list[float]


@dataclass
class History:
    rows: list[dict[str, float]] = field(default_factory=list)  # one for each finished epoch
    best_epoch: int = -1
    class_maps: list[float] = field(default_factory=list)  # of the latest validation
    start_map: float | None = None  # mAP50-95 of the starting weights, where they have the dataset's classes

    def add(self, summary: EpochSummary, validation: Validation | None) -> None:
        row = {"epoch": len(self.rows), "train/iou": summary.iou}
        row |= {f"train/{part}": loss for part, loss in zip(LOSS_PARTS, summary.losses, strict=True)}
        row |= {f"x/lr{group}": rate for group, rate in enumerate(summary.rates)}
        if validation:
            metrics = validation.metrics
            row |= {f"val/{part}": float(loss) for part, loss in zip(LOSS_PARTS, validation.losses, strict=True)}
            row |= {f"metrics/{column}": float(getattr(metrics, name)) for name, column in METRICS.items()}
            row["fitness"] = float(metrics.fitness)
            self.class_maps = metrics.class_maps.tolist()
            if self.best_epoch < 0 or row["fitness"] >= self.rows[self.best_epoch]["fitness"]:
                self.best_epoch = len(self.rows)
        self.rows.append(row)

    @property
    def latest_is_best(self) -> bool:
        return self.best_epoch == len(self.rows) - 1

    @property
    def maps(self) -> dict[int, float]:
        """mAP50-95 by the count of finished epochs, for those that were validated."""
        column = f"metrics/{METRICS['map']}"
        return {count: row[column] for count, row in enumerate(self.rows, 1) if column in row}

    def is_stale(self, patience: int) -> bool:
        """Whether the latest epoch was validated, `patience` or more epochs after the best."""
        validated = bool(self.rows) and "fitness" in self.rows[-1]
        return validated and 0 < patience <= len(self.rows) - 1 - self.best_epoch

    def latest_line(self, epochs: int) -> str:
        """The latest epoch, in the columns of HEADER."""
        values = [f"{self.rows[-1][column]:.4f}" for column in _SHOWN.values() if column in self.rows[-1]]
        return "".join(f"{cell:>10}" for cell in (f"{len(self.rows)}/{epochs}", *values))

    def write_csv(self, path: Path) -> None:
        with replacing(path) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in self.rows)
