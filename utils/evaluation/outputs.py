"""What a validation prints, and what it leaves in the run folder."""

import json
from pathlib import Path

import numpy as np

from utils.boxes import box_scale
from utils.console import say
from utils.evaluation.scoring import Metrics
from utils.evaluation.validation import Validation, Validator
from utils.files import replacing
from utils.reports.batches import MOST_IMAGES, draw_batch
from utils.reports.painter import Painter
from utils.reports.tables import text_table
from utils.reports.validation_plots import plot_confusion, plot_curves

HEADER = ("Class", "Images", "Labels", "P", "R", "mAP@.5", "mAP@.5:.95", "mAP@.75")


def print_table(metrics: Metrics, per_class: bool) -> None:
    """The row `all`, and with `per_class` one for each class that has labels."""
    classes = [row for row in metrics.per_class if row.labels] if per_class and len(metrics.per_class) > 1 else []
    rows = [
        (name, metrics.images, row.labels, row.precision, row.recall, row.map50, row.map, row.map75)
        for name, row in zip(["all", *(row.name for row in classes)], [metrics, *classes], strict=True)
    ]
    say(text_table(HEADER, rows))


def save_validation(folder: Path, validator: Validator, validation: Validation, painter: Painter | None) -> None:
    """Write metrics.json and, with a `painter`, the curves, the confusion matrix and the val_batch pictures."""
    metrics = validation.metrics
    with replacing(folder / "metrics.json") as partial:
        partial.write_text(json.dumps(metrics.as_dict(), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    if painter is not None:
        painter.draw(plot_confusion, metrics.confusion, list(validator.names), folder / "confusion_matrix.png")
        if metrics.labels:
            painter.draw(plot_curves, metrics.curves, folder)
        _draw_batches(folder, validator, validation)  # here, while the painter is busy


def _draw_batches(folder: Path, validator: Validator, validation: Validation) -> None:
    split, pictured = validator.split, validator.reader.pictured((validator.imgsz, validator.imgsz))
    for number, start in enumerate(range(0, len(pictured), MOST_IMAGES)):
        images, indices = pictured[start : start + MOST_IMAGES], validator.reader.order[start : start + MOST_IMAGES]
        labels, detections = [], []
        for index, image in zip(indices, images, strict=True):
            rows, found, scale = split.objects(index), validation.detections[index], box_scale(image.shape[:2])
            labels.append(np.column_stack([split.boxes[rows] * scale, split.classes[rows]]))
            detections.append(np.column_stack([found[:, :4] * scale / box_scale(split.size(index)), found[:, 4:]]))
        files = [split.files[index] for index in indices]
        for kind, boxes in ("labels", labels), ("pred", detections):
            draw_batch(images, boxes, files, validator.names, folder / f"val_batch{number}_{kind}.jpg")
