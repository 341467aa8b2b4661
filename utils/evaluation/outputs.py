"""What a validation prints, and what it leaves in the run folder."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import NamedTuple

import numpy as np

from utils.boxes import box_scale
from utils.console import say, warn
from utils.datasets.split import OVERLAP_NOTE
from utils.evaluation.diagnosis import Diagnosis, diagnose
from utils.evaluation.diagnosis_files import DIAGNOSIS_FILES, THRESHOLDS, save_diagnosis
from utils.evaluation.matching import CONFUSION_IOU, MATCH_IOU
from utils.evaluation.scoring import ClassMetrics, Metrics
from utils.evaluation.validation import Triple, Validation, Validator
from utils.files import replacing, when_free
from utils.reports.batches import MOST_IMAGES, draw_batch
from utils.reports.painter import Painter
from utils.reports.tables import text_table, write_csv
from utils.reports.validation_plots import plot_confusion, plot_curves, plot_size_study
from utils.wording import listed

HEADER = ("Class", "Images", "Labels", "P", "R", "mAP@.5", "mAP@.5:.95", "mAP@.75")
ADVICE_HEADER = ("Class", "Threshold", "P", "R")
SERIES_HEADER = ("weights", "imgsz", "precision", "recall", "map50", "map", "prepare_ms", "inference_ms", "nms_ms")
REPORTS = (
    "confusion_matrix.png",
    "confusion_matrix.csv",
    "[PR]_curve.png",
    "PR_curve.png",
    "F1_curve.png",
    "val_batch[012]_*.jpg",
    *DIAGNOSIS_FILES,
)


class Pass(NamedTuple):
    """One validation of a series."""

    weights: str
    imgsz: int
    metrics: Metrics
    times: Triple


def print_table(metrics: Metrics, per_class: bool) -> None:
    """The row `all`, and with `per_class` one for each class that has labels."""
    classes = [row for row in metrics.per_class if row.labels] if per_class and len(metrics.per_class) > 1 else []
    named: list[tuple[str, Metrics | ClassMetrics]] = [("all", metrics), *((row.name, row) for row in classes)]
    rows = [
        (name, metrics.images, row.labels, row.precision, row.recall, row.map50, row.map, row.map75)
        for name, row in named
    ]
    say(text_table(HEADER, rows))


def print_notes(validator: Validator, validation: Validation) -> None:
    """What a reader of the table must know: the thresholds, and whether the model has seen the images."""
    if validation.detect_flags:
        flags = f"{validation.detect_flags} --conf-thres {validation.metrics.confidence:g}"
        say(f"P and R are at IoU {MATCH_IOU} and the best mean F1, which detect.py gives with {flags}")
    if validator.split.overlaps_train:
        warn(OVERLAP_NOTE)


def print_diagnosis(diagnosis: Diagnosis, per_class: bool) -> None:
    """The costliest kinds of error, and the advised thresholds."""
    costs = sorted(diagnosis.costs.as_dict().items(), key=lambda item: -item[1])
    say("mAP50 lost to errors: " + ", ".join(f"{kind.replace('_', ' ')} {cost:z.3f}" for kind, cost in costs))
    advice = diagnosis.advice
    if not diagnosis.metrics.curves.f1.any():
        warn(f"No detection matches a label, so the thresholds in {THRESHOLDS} are not measured")
        return
    say(f"{THRESHOLDS} has each class's threshold for {advice.aim}. detect.py takes it as --thresholds")
    if per_class:
        say(text_table(ADVICE_HEADER, [astuple(row)[1:] for row in advice.classes if row.recall is not None]))
    if names := advice.switched_off:
        warn(f"No threshold gives {advice.aim} for these classes, so {THRESHOLDS} turns them off:\n{listed(names)}")


def save_validation(
    folder: Path,
    validator: Validator,
    validation: Validation,
    painter: Painter | None,
    min_precision: float | None = None,
) -> Diagnosis | None:
    """Write metrics.json, the diagnosis where there can be one and, with a `painter`, the pictures and the page."""
    metrics, names = validation.metrics, list(validator.names)
    for stale in [file for pattern in REPORTS for file in folder.glob(pattern)]:
        when_free(stale, stale.unlink)
    if painter is not None:  # first, so that all the rest is done while the painter is busy
        thresholds = f"Confidence above {metrics.confusion_conf:g}, IoU {CONFUSION_IOU}."
        painter.draw(plot_confusion, metrics.confusion, names, folder / "confusion_matrix.png", thresholds)
        if metrics.labels:
            painter.draw(plot_curves, metrics.curves, folder)
    diagnosis = diagnose(validator, validation, min_precision)
    figures = metrics.as_dict() | {"overlaps_train": validator.split.overlaps_train}
    if diagnosis:
        figures["map50_lost"] = diagnosis.costs.as_dict()
        figures["advice"] = [asdict(row) for row in diagnosis.advice.classes]
    else:  # the threshold would not be one for detect.py
        figures |= dict.fromkeys(["confidence", "map50_lost", "advice"])
    with replacing(folder / "metrics.json") as partial:
        partial.write_text(json.dumps(figures, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    if diagnosis:
        save_diagnosis(folder, diagnosis, with_page=painter is not None)
    if painter is not None:
        _write_confusion(folder / "confusion_matrix.csv", metrics.confusion, names)
        _draw_batches(folder, validator, validation)
    return diagnosis


def save_series(stem: Path, passes: Sequence[Pass], painter: Painter | None) -> None:
    """Print a row for each pass, and write them to STEM.csv and, with a `painter`, STEM.png."""
    rows = [(name, size, got.precision, got.recall, got.map50, got.map, *times) for name, size, got, times in passes]
    say(text_table(SERIES_HEADER, rows))
    write_csv(stem.with_suffix(".csv"), SERIES_HEADER, rows)
    stem.with_suffix(".png").unlink(missing_ok=True)
    if painter is not None:
        lines: dict[str, list[tuple[int, float, float]]] = {}
        for name, size, got, times in passes:
            lines.setdefault(name, []).append((size, times[1], got.map))
        painter.draw(plot_size_study, lines, stem.with_suffix(".png"))


def _write_confusion(path: Path, counts: np.ndarray, names: Sequence[str]) -> None:
    """True classes are columns, as in the picture."""
    labels = [*names, "background"]
    rows = ([label, *row] for label, row in zip(labels, counts.T.tolist(), strict=True))
    write_csv(path, ["predicted / true", *labels], rows)


def _draw_batches(folder: Path, validator: Validator, validation: Validation) -> None:
    split, pictured = validator.split, validator.reader.pictured((validator.imgsz, validator.imgsz))
    shown = validation.delivered or validation.detections
    for number, start in enumerate(range(0, len(pictured), MOST_IMAGES)):
        images, indices = pictured[start : start + MOST_IMAGES], validator.reader.order[start : start + MOST_IMAGES]
        labels, detections = [], []
        for index, image in zip(indices, images, strict=True):
            rows, found, scale = split.objects(index), shown[index], box_scale(image.shape[:2])
            labels.append(np.column_stack([split.boxes[rows] * scale, split.classes[rows]]))
            detections.append(np.column_stack([found[:, :4] * scale / box_scale(split.size(index)), found[:, 4:]]))
        files = [split.files[index] for index in indices]
        for kind, boxes in ("labels", labels), ("pred", detections):
            draw_batch(images, boxes, files, validator.names, folder / f"val_batch{number}_{kind}.jpg")
