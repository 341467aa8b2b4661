"""Tiles: their mAP on sheets of sixteen photos, and how time and memory grow with an image's area."""

from pathlib import Path

import cv2
import numpy as np

import val
from benchmarks.process import cpu_seconds, peak_memory
from benchmarks.sides import ours
from benchmarks.workspace import Workspace
from utils.boxes import Letterbox, box_scale, resize, xyxy2xywh
from utils.console import say, silence
from utils.datasets.scan import load_dataset
from utils.datasets.split import Dataset
from utils.media.images import read_image, write_image
from utils.yaml_file import write_yaml

TILE, CELL, ROWS = 640, 450, 4
ALONE_SIDE = 448  # the multiple of the stride that is nearest to a cell
SHEETS_A_SIDE = 1, 2, 4


def print_tiles(workspace: Workspace) -> None:
    with silence():
        sheets = _sheets(load_dataset(str(workspace.data), ["val"]), workspace.folder / "sheets")
    ways = {
        f"Each photo alone, at {ALONE_SIDE} px": {"data": workspace.data, "imgsz": ALONE_SIDE},
        f"Sheets, shrunk to {TILE} px": {"data": sheets, "imgsz": TILE},
        f"Sheets, `--tile {TILE}`": {"data": sheets, "imgsz": TILE, "tile": TILE},
    }
    common = {"weights": workspace.weights, "device": workspace.device, "project": workspace.folder, "map_only": True}
    with silence():
        maps = [100 * val.run(**way, **common)[0][3] for way in ways.values()]
    say("\n| Images | mAP50-95 | Share |\n|---|---|---|")
    for title, score in zip(ways, maps, strict=True):
        say(f"| {title} | {score:.1f} | {score / maps[0]:.0%} |")

    say(f"\n| `detect.py --tile {TILE}` | Image, GB | CPU seconds | Memory, GB |\n|---|---|---|---|")
    sheet, file = read_image(min(sheets.parent.glob("images/val/*"))), workspace.folder / "large.jpg"
    for count in SHEETS_A_SIDE:
        write_image(file, image := cv2.repeat(sheet, count, count))
        flags = "--weights", workspace.weights, "--source", file, "--tile", TILE, "--nosave", "--save-txt"
        job = ours(workspace).job("detect", *flags)
        say(f"| {len(image)} px | {image.nbytes / 1e9:.2f} | {cpu_seconds(job):.1f} | {peak_memory(job) / 1e9:.2f} |")


def _sheets(dataset: Dataset, folder: Path) -> Path:
    """The val images side by side, each in a square cell. Returns the description."""
    split, side = dataset.splits["val"], ROWS * CELL
    for kind in "images", "labels":
        (folder / kind / "val").mkdir(parents=True)
    for first in range(0, len(split), ROWS**2):
        sheet, labels = np.zeros((side, side, 3), np.uint8), []
        for place, index in enumerate(range(first, min(first + ROWS**2, len(split)))):
            box, rows = Letterbox.fixed(split.size(index), (CELL, CELL)), split.objects(index)
            top, left = CELL * (place // ROWS), CELL * (place % ROWS)
            photo = resize(split.read(index, box.resized), box.resized, by_area=True)
            sheet[top : top + CELL, left : left + CELL] = box.apply(photo)
            corners = box.to_canvas(split.boxes[rows] * box_scale(box.original)) + np.array([left, top] * 2)
            labels.append(np.column_stack([split.classes[rows], xyxy2xywh(corners) / side]))
        write_image(folder / f"images/val/{first:06}.png", sheet)
        np.savetxt(folder / f"labels/val/{first:06}.txt", np.concatenate(labels), "%d %.6f %.6f %.6f %.6f")
    write_yaml(folder / "data.yaml", {"val": "images/val", "names": dataset.names})
    return folder / "data.yaml"
