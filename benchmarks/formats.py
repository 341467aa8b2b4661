"""Each export format's size, and its time for one image through the Python API, against the .pt weights."""

import statistics
import timeit
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import export
from benchmarks.workspace import Workspace, copy_dataset
from utils.boxes import Letterbox
from utils.console import say, silence, warn
from utils.detection.api import load
from utils.exporting.workflow import WRITERS
from utils.media.images import read_image
from utils.options.export import Format

SIDE = 640
CALLS = 10  # in a row, for each of --repeats
DATASET_IMAGES = 8  # to calibrate int8 on; its speed does not depend on how many

FORMATS: dict[str, tuple[Format, bool]] = {  # the format, and whether it is in int8
    "TorchScript": ("torchscript", False),
    "ONNX": ("onnx", False),
    "ONNX, int8": ("onnx", True),
    "OpenVINO": ("openvino", False),
    "OpenVINO, int8": ("openvino", True),
    "NCNN": ("ncnn", False),
    "LiteRT": ("tflite", False),
    "YOLOv5's `.pt`": ("yolov5", False),
}


def print_formats(workspace: Workspace, repeats: int) -> None:
    data = copy_dataset(workspace.data_name, workspace.folder / "formats", DATASET_IMAGES)
    files = {"The weights": workspace.weights}
    for title, (kind, int8) in FORMATS.items():
        if not all(map(find_spec, WRITERS[kind].modules)):
            warn(f"{title} is left out. It needs: pip install '.[{kind}]'")
            continue
        calibration = {"int8": True, "data": data} if int8 else {}
        with silence():
            [name] = export.run(weights=workspace.weights, include=kind, imgsz=SIDE, output=data.parent, **calibration)
        files[title] = Path(name)

    photo = read_image(min(data.parent.glob("images/val/*")))
    image = Letterbox.fixed(photo.shape[:2], (SIDE, SIDE)).apply(photo)  # square, so that all do the same work
    with silence():
        calls = {title: partial(load(file, device=workspace.device), image, SIDE) for title, file in files.items()}
    rounds = [
        {title: statistics.median(timeit.repeat(call, number=1, repeat=CALLS)) for title, call in calls.items()}
        for _ in range(repeats)
    ]
    say(f"\n| Format | ms for an image of {SIDE} px | Times as fast | MB |\n|---|---|---|---|")
    for title, file in files.items():
        seconds = statistics.median(took[title] for took in rounds)
        ratio = statistics.median(took["The weights"] / took[title] for took in rounds)
        size = sum(part.stat().st_size for part in (file.iterdir() if file.is_dir() else [file]))
        say(f"| {title} | {seconds * 1000:.1f} | {ratio:.2f} | {size / 1e6:.1f} |")
