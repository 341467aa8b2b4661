"""What export.py does. An export is written aside and checked, and only then takes its place."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from models.yolo import Model
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.console import say, silence
from utils.datasets.description import read_names
from utils.devices import select_device
from utils.errors import UserError, require_extra
from utils.exporting.checking import (
    check_detections,
    check_predictions,
    exact_float32,
    lenient_threshold,
    sample_images,
)
from utils.exporting.writers import write_onnx, write_openvino, write_torchscript
from utils.exporting.yolov5 import refuse_other_parts, write_yolov5
from utils.files import user_path
from utils.inference.classes import map_classes
from utils.inference.exported import OPENVINO_SUFFIX, failing_as, is_exported, load_exported
from utils.inference.nms import NmsSettings
from utils.inference.runtime import Network, open_weights
from utils.options.export import ExportOptions, Format

MAX_INPUT_PIXELS = 1 << 26  # in the whole batch: 160 images of 640 px

_FORMATS = {
    "onnx": (".onnx", write_onnx),
    "torchscript": (".torchscript", write_torchscript),
    "openvino": (OPENVINO_SUFFIX, write_openvino),
    "yolov5": ("_yolov5.pt", write_yolov5),
}


def export(options: ExportOptions) -> list[Path]:
    """Write each of the weights in each format, and return the paths."""
    device = select_device(options.device)
    if "openvino" in options.include:
        require_extra("openvino", "onnx", "openvino")
    if "onnx" in options.include:
        require_extra("onnx", "onnx", "onnxruntime")
    stems = [user_path(options.output or Path(name).parent) / Path(name).stem for name in options.weights]
    if len(set(stems)) < len(stems):
        raise UserError("Two of the weights have the same name, so one's exports would replace the other's")
    targets = {Path(f"{stem}{_FORMATS[kind][0]}").resolve() for stem in stems for kind in options.include}
    for name in options.weights:
        if user_path(name).resolve() in targets:
            raise UserError(f"An export would replace {name}. Give another --output")

    paths = []
    for name, stem in zip(options.weights, stems, strict=True):
        network = _load(name, options)
        images = sample_images(*_input_shape(network, options))
        for kind in options.include:
            paths.append(stem.with_name(stem.name + _FORMATS[kind][0]))
            with failing_as(f"The {kind} export of {name} failed"), exact_float32():
                difference = _write_checked(kind, network, images, paths[-1], options, device)
            say(f"Exported {paths[-1]}. Its output is within {difference:.1e} of the model's")
    return paths


def _load(name: str, options: ExportOptions) -> Network:
    if is_exported(Path(name)):
        raise UserError(f"{name} is an export already. Give the .pt weights")
    network = open_weights(name)
    assert isinstance(network, Network)
    model = network.model
    if "yolov5" in options.include:
        refuse_other_parts(model, name)
    if options.data:  # the output keeps the model's order of classes
        with silence():
            names, numbers = map_classes(model.names, read_names(options.data), options.data)
        model.names = [
            own if number is None else names[number] for own, number in zip(model.names, numbers, strict=True)
        ]
    return network


def _input_shape(network: Network, options: ExportOptions) -> tuple[int, int, int]:
    height, width = network.preprocessing.announce_size(options.imgsz, int(network.model.stride.max()))
    if options.batch_size * height * width > MAX_INPUT_PIXELS:
        raise UserError(f"The input may have {MAX_INPUT_PIXELS:,} pixels in all. For more, export with --dynamic")
    return options.batch_size, height, width


def _write_checked(
    kind: Format, network: Network, images: torch.Tensor, path: Path, options: ExportOptions, device: torch.device
) -> float:
    """Returns the largest difference from the model's output."""
    if kind == "torchscript" and not options.dynamic:  # a trace fits any size, unless a user's block has fixed one
        with suppress(UserError, ValueError):
            return _write_checked(kind, network, images, path, options.model_copy(update={"dynamic": True}), device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=path.parent) as staging:
        draft = Path(staging) / path.name
        _FORMATS[kind][1](network, images, draft, options)
        difference = _check(draft, network.model, images, options, device)
        if draft.is_dir():
            path.mkdir(exist_ok=True)
            for file in draft.iterdir():
                file.replace(path / file.name)
        else:
            draft.replace(path)
    return difference


def _check(draft: Path, model: Model, images: torch.Tensor, options: ExportOptions, device: torch.device) -> float:
    """Run the file as detect.py would. NMS is added between two checks, so that it cannot hide a wrong network."""
    if draft.suffix == ".pt":
        return check_predictions(build_model(load_checkpoint(draft)), model, images, half=options.half)
    exported, inputs = load_exported(draft, device), [images]
    if options.dynamic:  # another batch, height and width than were traced
        height, width = (side + exported.stride for side in images.shape[2:])
        inputs.append(sample_images(2 if len(images) == 1 else 1, height, width))
    difference = max(check_predictions(exported, model, batch, half=options.half) for batch in inputs)
    if options.nms:
        settings = NmsSettings(options.conf_thres, options.iou_thres, options.max_det, agnostic=options.agnostic_nms)
        _add_checked_nms(draft, images, exported(images), settings, device)
    return difference


def _add_checked_nms(
    draft: Path, images: torch.Tensor, predictions: torch.Tensor, settings: NmsSettings, device: torch.device
) -> None:
    """The sample images show no objects, so the graph is first tried with a threshold that lets some boxes through."""
    from utils.exporting.onnx_nms import with_nms  # imports onnx, which is an extra

    graph = draft.read_bytes()
    for tried in replace(settings, conf=lenient_threshold(predictions)), settings:
        draft.write_bytes(with_nms(graph, tried))
        with silence():
            check_detections(load_exported(draft, device)(images), predictions, tried)
