"""A split's detections as label files, and as COCO results."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath

import numpy as np

from utils.checkpoints.classes import match_classes
from utils.datasets.description import read_description, read_names
from utils.datasets.split import Dataset, Split
from utils.detection.detections import write_label_file
from utils.errors import UserError
from utils.evaluation.matching import coco_boxes
from utils.files import replacing
from utils.media.names import unique_names, unique_stems
from utils.yaml_file import ROOT

_MARK = ".labels-from-val"  # beside a labels folder that we wrote, which looks just like a dataset's
_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_RESPELLED_NAMES = 6  # Darknet's list of COCO's classes has 'aeroplane', 'sofa' and four more of that kind


def protect_labels(folder: Path) -> None:
    """Refuse a run's `folder` in which `write_labels` would replace anything but its own earlier files."""
    labels = folder / "labels"
    if labels.is_symlink() or (labels.exists() and not (folder / _MARK).exists()):
        raise UserError(f"{labels} is not from an earlier validation, and --save-txt would replace it. Change --name")


def write_labels(folder: Path, split: Split, detections: Sequence[np.ndarray], *, with_confidence: bool) -> None:
    """A file in `folder`/labels for each image with detections, named by its place below the images' common folder."""
    root = os.path.commonpath({PurePath(file).parent for file in split.files})
    stems = unique_stems(unique_names(PurePath(file).relative_to(root) for file in split.files), ())
    protect_labels(folder)
    (folder / _MARK).touch()
    with suppress(FileNotFoundError):
        shutil.rmtree(folder / "labels")
    (folder / "labels").mkdir()
    for index, (stem, rows) in enumerate(zip(stems, detections, strict=True)):
        write_label_file(folder / "labels" / f"{stem}.txt", rows, split.size(index), with_confidence=with_confidence)


def category_ids(dataset: Dataset, split: str) -> Sequence[int]:
    """The dataset's own ids. Label files have none, so COCO's classes in numbered images get COCO's ids."""
    has_annotations = any(part.coco_file for part in read_description(dataset.description).splits[split])
    is_numbered = all(isinstance(image, int) for image in dataset.splits[split].image_ids)
    if len(dataset.names) == len(_COCO_IDS) and is_numbered and not has_annotations:
        matches = match_classes(dataset.names, read_names(ROOT / "data/coco.yaml"))
        places = [matches.get(index, index) for index in range(len(_COCO_IDS))]
        if len(matches) >= len(_COCO_IDS) - _RESPELLED_NAMES and len(set(places)) == len(places):
            return [_COCO_IDS[place] for place in places]
    return dataset.category_ids


def write_coco_results(path: Path, split: Split, detections: Sequence[np.ndarray], category_ids: Sequence[int]) -> None:
    """One image to a line, so that memory does not grow with the file."""
    with replacing(path) as partial, partial.open("w", encoding="ascii") as file:
        file.write("[")
        separator = "\n"
        for image, rows in zip(split.image_ids, detections, strict=True):
            boxes = coco_boxes(rows[:, :4]).round(3).tolist()
            records = [
                {"image_id": image, "category_id": category_ids[int(index)], "bbox": box, "score": round(confidence, 6)}
                for box, (confidence, index) in zip(boxes, rows[:, 4:].tolist(), strict=True)
            ]
            if records:
                file.write(separator + json.dumps(records)[1:-1])
                separator = ",\n"
        file.write("\n]\n")
