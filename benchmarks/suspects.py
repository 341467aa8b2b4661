"""How many labels that were spoiled on purpose come first in suspects.csv."""

import csv
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import train
import val
from benchmarks.workspace import Workspace, copy_dataset
from utils.boxes import box_scale, xywh2xyxy, xyxy2xywh
from utils.console import say, silence
from utils.datasets.scan import load_dataset
from utils.evaluation.matching import MATCH_IOU, box_ious

SPOILED_SHARE = 0.05
FAULTS = "deleted", "moved", "another class"
SHIFT = 0.4, 0.8  # of a moved box's size, in any direction
EPOCHS, IMGSZ = 15, 320


class Spoiled(NamedTuple):
    fault: str
    image: str
    true_box: np.ndarray  # xyxy pixels
    label_box: np.ndarray  # as the label now has it


def print_suspects(workspace: Workspace, seeds: int) -> None:
    options = {"imgsz": IMGSZ, "epochs": EPOCHS, "noval": True, "device": workspace.device, "project": workspace.folder}
    with silence():
        run = train.run(data=workspace.other_data, weights=workspace.weights, **options)
    print_found(workspace.other_data, run.folder / "weights/best.pt", workspace.device, seeds)


def print_found(data: Path, weights: Path, device: str, seeds: int) -> None:
    planted, found, shares = Counter[str](), Counter[str](), []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder, silence():
            spoiled = _spoil(copy := copy_dataset(str(data), Path(folder)), np.random.default_rng(seed))
            val.run(data=copy, weights=weights, device=device, noplots=True, project=folder)
            with Path(folder, "exp/suspects.csv").open(encoding="utf-8", newline="") as file:
                top = list(csv.DictReader(file))[: len(spoiled)]
        named = [one.fault for one in spoiled if any(_names(suspect, one) for suspect in top)]
        planted.update(one.fault for one in spoiled)
        found.update(named)
        shares.append(len(named) / len(spoiled))
    say("\n| Spoiled labels | Among as many top suspects |\n|---|---|")
    for fault in planted:
        say(f"| {fault.capitalize()} | {found[fault] / planted[fault]:.0%} |")
    say(f"| All | {statistics.mean(shares):.0%}, from {min(shares):.0%} to {max(shares):.0%} over the seeds |")


def _spoil(data: Path, rng: np.random.Generator) -> list[Spoiled]:
    """Rewrite the val labels of a dataset's copy."""
    dataset = load_dataset(str(data), ["val"])
    split, nc, spoiled = dataset.splits["val"], len(dataset.names), []
    boxes, classes, kept = xyxy2xywh(split.boxes), split.classes.copy(), np.ones(len(split.classes), bool)
    for number, row in enumerate(rng.choice(len(classes), round(SPOILED_SHARE * len(classes)), replace=False)):
        fault, image = FAULTS[number % len(FAULTS)], split.image_of_row[row]
        if fault == "deleted":
            kept[row] = False
        elif fault == "moved":
            angle, half = rng.uniform(0, 2 * np.pi), boxes[row, 2:] / 2
            step = rng.uniform(*SHIFT) * boxes[row, 2:] * (np.cos(angle), np.sin(angle))
            centre = boxes[row, :2] + step
            boxes[row, :2] = np.where((centre < half) | (centre > 1 - half), centre - 2 * step, centre)  # stay inside
        else:
            classes[row] = (classes[row] + rng.integers(1, nc)) % nc
        scale = box_scale(split.size(image))
        spoiled.append(Spoiled(fault, split.files[image], split.boxes[row] * scale, xywh2xyxy(boxes[row]) * scale))
    for index, file in enumerate(split.files):
        rows = split.objects(index)[kept[split.objects(index)]]
        labels = np.column_stack([classes[rows], boxes[rows]])
        np.savetxt(data.parent / f"labels/val/{Path(file).stem}.txt", labels, "%d %.6f %.6f %.6f %.6f")
    return spoiled


def _names(suspect: dict[str, str], spoiled: Spoiled) -> bool:
    """Whether a row of suspects.csv points at the spoiled label, or at the object that it was on."""

    def overlaps(side: str, box: np.ndarray) -> bool:
        cells = [suspect[f"{side}_{corner}"] for corner in ("xmin", "ymin", "xmax", "ymax")]
        return all(cells) and box_ious(np.array([cells], float), box[None]).item() >= MATCH_IOU

    is_here = suspect["image"] == spoiled.image
    return is_here and (overlaps("model", spoiled.true_box) or overlaps("label", spoiled.label_box))
