"""How time and memory grow with the number of images, and with the number of epochs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.process import Job, family_memory, peak_memory, seconds
from benchmarks.sides import OURS, ours
from benchmarks.workspace import Workspace
from utils.boxes import box_scale
from utils.console import say
from utils.datasets.scan import load_dataset
from utils.datasets.shapes import NAMES, generate_shapes
from utils.evaluation.scoring import score
from utils.loading.store import ImageStore
from utils.yaml_file import write_yaml

COUNTS = 10_000, 100_000
DISTINCT_IMAGES = 1000
GUESSES_AN_OBJECT = 10
EPOCHS, SHOWN_EPOCHS = 30, (2, 10, 20, 29)


def print_growth(workspace: Workspace) -> None:
    say("\n| Work | 10,000 images | 100,000 images | Growth in time | in memory |\n|---|---|---|---|---|")
    source = generate_shapes(workspace.folder / "distinct", {"val": DISTINCT_IMAGES}, side=64).parent
    descriptions = [_linked_dataset(source, count) for count in COUNTS]
    for work, title in {"scan": "Scan and label store", "score": "Scoring 30 detections an image"}.items():
        commands = [[sys.executable, "-m", "benchmarks.growth", work, str(data)] for data in descriptions]
        jobs = [Job([command], OURS, times_itself=True) for command in commands]
        small, large = ((peak_memory(job), seconds(job)) for job in jobs)
        cells = [f"{took:.2f} s, {memory / 1e9:.2f} GB" for memory, took in (small, large)]
        say(f"| {title} | {' | '.join(cells)} | {large[1] / small[1]:.1f} | {large[0] / small[0]:.1f} |")

    memory = _memory_by_epoch(workspace)
    say("\nGB in training, after epoch " + ", ".join(f"{epoch}: {memory[epoch] / 1e9:.3f}" for epoch in SHOWN_EPOCHS))


def _linked_dataset(source: Path, count: int) -> Path:
    folder = source.with_name(f"linked {count}")
    for kind, suffix in ("images", "jpg"), ("labels", "txt"):
        (folder / kind).mkdir(parents=True)
        for index in range(count):
            os.link(source / f"{kind}/val/{index % DISTINCT_IMAGES:05}.{suffix}", folder / f"{kind}/{index}.{suffix}")
    write_yaml(folder / "data.yaml", {"val": "images", "names": list(NAMES)})
    return folder / "data.yaml"


def _memory_by_epoch(workspace: Workspace) -> dict[int, int]:
    flags = "--data", workspace.other_data, "--weights", workspace.weights, "--imgsz", 320, "--epochs", EPOCHS
    (command,) = ours(workspace).job("train", *flags).commands
    memory = {}
    with subprocess.Popen(command, cwd=workspace.folder, env=OURS, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            epoch, _, last = "".join(line.split()[:1]).partition("/")
            if last == str(EPOCHS - 1):
                memory[int(epoch)] = family_memory(psutil.Process(process.pid))
    return memory


def _timed(work: str, data: str) -> float:
    start = time.perf_counter()
    split = load_dataset(data, ["val"]).splits["val"]
    ImageStore(split, 640)
    if work == "score":
        rng, detections = np.random.default_rng(0), []
        for index in range(len(split)):
            rows = split.objects(index).repeat(GUESSES_AN_OBJECT)
            boxes = split.boxes[rows] * box_scale(split.size(index)) + rng.uniform(-3, 3, (len(rows), 4))
            confidences = np.sort(rng.random(len(rows)))[::-1]
            detections.append(np.column_stack([boxes, confidences, split.classes[rows]]).astype(np.float32))
        start = time.perf_counter()
        score(split, detections, NAMES)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_timed(*sys.argv[1:]))
