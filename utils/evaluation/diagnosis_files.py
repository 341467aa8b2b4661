"""A diagnosis as files: the thresholds, two tables, and the content of the errors page."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np
import yaml

from utils.boxes import box_scale
from utils.datasets.split import OVERLAP_NOTE
from utils.evaluation.diagnosis import COUNTS, Diagnosis
from utils.evaluation.error_kinds import KINDS
from utils.evaluation.scenes import Scene
from utils.evaluation.suspects import SUSPICIONS
from utils.files import replacing
from utils.reports.errors_page import ClassRow, ErrorsPage, Gallery, Mark, Picture, picture, render_page
from utils.reports.tables import write_csv

THRESHOLDS, IMAGES, SUSPECTS, PAGE = DIAGNOSIS_FILES = "thresholds.yaml", "images.csv", "suspects.csv", "errors.html"
WORST_SHOWN, SUSPECTS_SHOWN = 12, 12  # the latter of each kind
IMAGE_SIDE, CROP_SIDE = 800, 256  # the most pixels that a picture stores
CROP_REACH, MIN_CROP = 2.0, 64  # a crop's side is the suspect's times this, and at least these pixels
_CORNERS = "xmin", "ymin", "xmax", "ymax"


def save_diagnosis(folder: Path, diagnosis: Diagnosis, *, with_page: bool) -> None:
    advice, files = diagnosis.advice, diagnosis.scenes.split.files
    heading = f"# For {advice.aim}. Use with: detect.py {diagnosis.detect_flags} --thresholds {THRESHOLDS}\n"
    _write_text(
        folder / THRESHOLDS, heading + yaml.safe_dump(diagnosis.thresholds, sort_keys=False, allow_unicode=True)
    )

    suspects = np.bincount(diagnosis.suspects["image"], minlength=len(files)).tolist()
    rows = ([files[image], *counts, suspects[image]] for image, *counts in diagnosis.counts.tolist())
    write_csv(folder / IMAGES, [*COUNTS, "suspects"], rows)
    sides = [f"{side}_{column}" for side in ("label", "model") for column in ("class", *_CORNERS)]
    write_csv(folder / SUSPECTS, ["image", "suspicion", "score", *sides, "confidence"], _suspect_rows(diagnosis))
    if with_page:
        _write_text(folder / PAGE, render_page(_page(diagnosis)))


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def _suspect_rows(diagnosis: Diagnosis) -> Iterator[list[object]]:
    split, names = diagnosis.scenes.split, diagnosis.names
    for score, suspicion, image, row, detection in diagnosis.suspects.tolist():
        label: list[object] = [None] * 5
        found: list[object] = [None] * 6
        if row >= 0:
            label = [names[split.classes[row]], *_rounded(split.boxes[row] * box_scale(split.size(image)))]
        if not np.isnan(detection[4]):
            found = [names[int(detection[5])], *_rounded(detection[:4]), round(float(detection[4]), 3)]
        yield [split.files[image], SUSPICIONS[suspicion], round(score, 2), *label, *found]


def _rounded(box: np.ndarray) -> list[float]:
    return [round(side, 1) for side in box.tolist()]


def _page(diagnosis: Diagnosis) -> ErrorsPage:
    metrics, counts, suspects = diagnosis.metrics, diagnosis.counts, diagnosis.suspects
    errors = counts["false_alarms"] + counts["misses"]
    worst = counts["image"][np.lexsort((counts["hits"], -errors))][: min(WORST_SHOWN, np.count_nonzero(errors))]
    by_kind = [np.flatnonzero(suspects["suspicion"] == kind) for kind in range(len(SUSPICIONS))]
    whole, crops = _pictures(diagnosis, worst.tolist(), [i for chosen in by_kind for i in chosen[:SUSPECTS_SHOWN]])

    advised, classes = {row.index: row for row in diagnosis.advice.classes}, []
    for index, lost in zip(diagnosis.costs.classes.tolist(), diagnosis.costs.lost.tolist(), strict=True):
        row, advice = metrics.per_class[index], advised.get(index)
        at_threshold = (advice.threshold, advice.precision, advice.recall) if advice else (None, None, None)
        classes.append(
            ClassRow(row.name, row.labels, row.map50 or 0, dict(zip(KINDS, lost, strict=True)), *at_threshold)
        )
    return ErrorsPage(
        images=metrics.images,
        labels=metrics.labels,
        map50=metrics.map50,
        map=metrics.map,
        costs=diagnosis.costs.as_dict(),
        classes=classes,
        aim=diagnosis.advice.aim,
        detect_flags=f"{diagnosis.detect_flags} --thresholds {THRESHOLDS}",
        totals={name: int(counts[name].sum()) for name in ("hits", "false_alarms", "misses")},
        worst=[whole[image] for image in worst.tolist()],
        suspects={
            kind: Gallery(len(chosen), [crops[index] for index in chosen[:SUSPECTS_SHOWN]])
            for kind, chosen in zip(SUSPICIONS, by_kind, strict=True)
        },
        notes=[OVERLAP_NOTE] if diagnosis.scenes.split.overlaps_train else [],
    )


def _pictures(
    diagnosis: Diagnosis, worst: list[int], suspects: list[int]
) -> tuple[dict[int, Picture], dict[int, Picture]]:
    """Of these images and of these suspects. Each image is decoded once, and one is in memory at a time."""
    split, names = diagnosis.scenes.split, diagnosis.names
    thresholds, root = diagnosis.advice.thresholds(len(names)), os.path.commonpath({*map(os.path.dirname, split.files)})
    wanted: dict[int, list[int]] = defaultdict(list, {image: [] for image in worst})
    for index in suspects:
        wanted[int(diagnosis.suspects["image"][index])].append(index)

    whole, crops = {}, {}
    for image, indices in wanted.items():
        scene, (height, width) = diagnosis.scenes[image].above(thresholds), split.size(image)
        pixels, name = split.read_or_skip(image, (height, width)), str(PurePath(split.files[image]).relative_to(root))
        if image in worst:
            whole[image] = picture(pixels, name, (0, 0, width, height), _outcomes(scene, names), IMAGE_SIDE)
        for index in indices:
            subject, others = _dispute(scene, diagnosis.suspects[index], names)
            crops[index] = picture(pixels, name, _around(subject, height, width), subject + others, CROP_SIDE)
    return whole, crops


def _outcomes(scene: Scene, names: list[str]) -> list[Mark]:
    missed = scene.support == 0
    misses = zip(scene.boxes[missed].tolist(), scene.classes[missed], strict=True)
    found = zip(scene.detections.tolist(), scene.hits, strict=True)
    return [Mark("miss", box, names[index]) for box, index in misses] + [
        Mark("hit" if is_hit else "alarm", box, names[int(index)], confidence)
        for (*box, confidence, index), is_hit in found
    ]


def _dispute(scene: Scene, suspect: np.void, names: list[str]) -> tuple[list[Mark], list[Mark]]:
    """The suspect label and the model's box, where each exists; and the image's other labels."""
    labels = [
        Mark("label" if row == suspect["row"] else "other", box, names[index])
        for row, box, index in zip(scene.rows, scene.boxes.tolist(), scene.classes, strict=True)
    ]
    subject, (*box, confidence, index) = (
        [mark for mark in labels if mark.kind == "label"],
        suspect["detection"].tolist(),
    )
    if not np.isnan(confidence):
        subject.append(Mark("model", box, names[int(index)], confidence))
    return subject, [mark for mark in labels if mark.kind == "other"]


def _around(marks: list[Mark], height: int, width: int) -> tuple[int, int, int, int]:
    """A window on the image that shows the `marks` with their surroundings. It is square where the image allows."""
    corners = np.array([mark.box for mark in marks]).reshape(-1, 2)
    low, high = corners.min(0), corners.max(0)
    sides = np.minimum(max(CROP_REACH * (high - low).max(), MIN_CROP), (width, height)).astype(int)
    left, top = ((low + high - sides) / 2).clip(0, np.subtract((width, height), sides)).astype(int).tolist()
    return left, top, left + int(sides[0]), top + int(sides[1])
