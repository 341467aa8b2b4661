"""What export.py does. An export is written aside and checked, and only then takes its place."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from utils.checkpoints.loading import build_model, load_checkpoint
from utils.console import say, silence, warn
from utils.datasets.description import read_names
from utils.datasets.scan import SINGLE_CLASS_NAME, load_dataset
from utils.datasets.split import Dataset
from utils.devices import select_device
from utils.errors import UserError, require_extra
from utils.evaluation.unseen import without_trained_images
from utils.exporting.accuracy import AccuracyCheck, Scores
from utils.exporting.checking import (
    check_detections,
    check_predictions,
    exact_float32,
    lenient_threshold,
    sample_images,
)
from utils.exporting.int8 import write_int8
from utils.exporting.mobile import write_ncnn, write_tflite
from utils.exporting.writers import write_onnx, write_openvino, write_torchscript
from utils.exporting.yolov5 import refuse_other_parts, write_yolov5
from utils.files import user_path
from utils.inference.classes import map_classes
from utils.inference.exported import NCNN_SUFFIX, OPENVINO_SUFFIX, failing_as, is_exported, load_exported
from utils.inference.nms import NmsSettings
from utils.inference.runtime import LoadedModel, open_weights
from utils.options.export import ExportOptions, Format

MAX_INPUT_PIXELS = 1 << 26  # in the whole batch: 160 images of 640 px


class Writer(NamedTuple):
    ending: str
    write: Callable[[LoadedModel, Tensor, Path, ExportOptions], None]
    modules: tuple[str, ...] = ()  # that it needs, from the extra of the format's name


WRITERS: dict[Format, Writer] = {
    "onnx": Writer(".onnx", write_onnx, ("onnx", "onnxruntime")),
    "torchscript": Writer(".torchscript", write_torchscript),
    "openvino": Writer(OPENVINO_SUFFIX, write_openvino, ("onnx", "openvino")),
    "ncnn": Writer(NCNN_SUFFIX, write_ncnn, ("pnnx", "ncnn")),
    "tflite": Writer(".tflite", write_tflite, ("litert_torch", "ai_edge_litert")),
    "yolov5": Writer("_yolov5.pt", write_yolov5),
}


def export(options: ExportOptions) -> list[Path]:
    """Write each of the weights in each format, and return the paths."""
    device = select_device(options.device)
    for kind in options.include:
        require_extra(kind, *WRITERS[kind].modules)
    paths = [[_path(name, kind, options) for kind in options.include] for name in options.weights]
    written = [path for formats in paths for path in formats]
    if len(targets := {path.resolve() for path in written}) < len(written):
        raise UserError("Two of the weights have the same name, so one's exports would replace the other's")
    for name in options.weights:
        if is_exported(Path(name)):
            raise UserError(f"{name} is an export already. Give the .pt weights")
        if user_path(name).resolve() in targets:
            raise UserError(f"An export would replace {name}. Give another --output")

    load_once = cache(partial(_load_dataset, options))
    for name, formats in zip(options.weights, paths, strict=True):
        network = _load_network(name, options)
        dataset = load_once(single_cls=network.model.names == [SINGLE_CLASS_NAME])
        exporter = _Exporter(network, dataset and without_trained_images(dataset, [name]), options, device)
        for kind, path in zip(options.include, formats, strict=True):
            with failing_as(f"The {kind} export of {name} failed"), exact_float32():
                difference, scores = exporter.write_checked(kind, path, options)
            agreement = "" if options.int8 else f". Its output is within {difference:.1e} of the model's"
            say(f"Exported {path}{agreement}")
            if scores:
                scores.report()
            elif options.is_scored(kind):
                say("To score it on val too, give --data")
    return written


def _path(name: str, kind: Format, options: ExportOptions) -> Path:
    folder = user_path(options.output or Path(name).parent)
    return folder / f"{Path(name).stem}{'_int8' if options.int8 else ''}{WRITERS[kind].ending}"


def _load_dataset(options: ExportOptions, *, single_cls: bool) -> Dataset | None:
    """Where some export is scored. The others need only the names in --data, and none of its images."""
    if not (options.data and any(map(options.is_scored, options.include))):
        return None
    splits = ["train", "val"] if options.int8 else ["val"]
    dataset = load_dataset(options.data, splits, single_cls=single_cls, skip_bad=options.skip_bad)
    if options.int8 and dataset.splits["val"].overlaps_train:
        warn("The images of val are also in train, so int8 is scored on images that it may be calibrated on")
    return dataset


def _load_network(name: str, options: ExportOptions) -> LoadedModel:
    network = open_weights(name)
    assert isinstance(network, LoadedModel)
    model = network.model
    if "yolov5" in options.include:
        refuse_other_parts(model, name)
    names = read_names(options.data) if options.data else []
    is_merged = model.names == [SINGLE_CLASS_NAME] and len(names) > 1  # trained with --single-cls
    if names and not is_merged:  # the output keeps the model's order of classes
        with silence():
            numbers = map_classes(model.names, names, options.data).numbers
        model.names = [
            own if number is None else names[number] for own, number in zip(model.names, numbers, strict=True)
        ]
    return network


class _Exporter:
    """Writes one network in any format."""

    def __init__(
        self, network: LoadedModel, dataset: Dataset | None, options: ExportOptions, device: torch.device
    ) -> None:
        size = network.preprocessing.announce_size(options.imgsz, int(network.model.stride.max()))
        if options.batch_size * size[0] * size[1] > MAX_INPUT_PIXELS:
            raise UserError(f"The input may have {MAX_INPUT_PIXELS:,} pixels in all. For more, export with --dynamic")
        self.network, self.device, self.images = network, device, sample_images(options.batch_size, *size)
        self.dataset = dataset and dataset.with_pixel_scale(network.preprocessing.pixel_scale)
        self.accuracy = self.dataset and AccuracyCheck(network, self.dataset, size, device)

    def write_checked(self, kind: Format, path: Path, options: ExportOptions) -> tuple[float, Scores | None]:
        """Returns the largest difference from the model's output, and the scores on val.

        int8 and NMS are added after the first check, so that neither can hide a wrong network.
        """
        if kind == "torchscript" and not options.dynamic:  # a trace fits any size, unless a user's block has fixed one
            with suppress(UserError, ValueError):
                return self.write_checked(kind, path, options.model_copy(update={"dynamic": True}))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=path.parent) as staging:
            draft = Path(staging) / path.name
            WRITERS[kind].write(self.network, self.images, draft, options)
            difference = self._compare(draft, options)
            if options.int8 and self.dataset:
                write_int8(self.network, self.images, draft, options, self.dataset.splits["train"])
            scores = self.accuracy(draft) if self.accuracy and options.is_scored(kind) else None
            if options.nms:
                self._add_checked_nms(draft, options)
            if draft.is_dir():
                path.mkdir(exist_ok=True)
                for file in draft.iterdir():
                    file.replace(path / file.name)
            else:
                draft.replace(path)
        return difference, scores

    def _compare(self, draft: Path, options: ExportOptions) -> float:
        """Run the file as detect.py would."""
        model, inputs = self.network.model, [self.images]
        exported = load_exported(draft, self.device) if is_exported(draft) else build_model(load_checkpoint(draft))
        if options.dynamic:  # another batch, height and width than were traced
            height, width = (side + int(model.stride.max()) for side in self.images.shape[2:])
            inputs.append(sample_images(2 if len(self.images) == 1 else 1, height, width))
        return max(check_predictions(exported, model, batch, half=options.half) for batch in inputs)

    def _add_checked_nms(self, draft: Path, options: ExportOptions) -> None:
        """The sample images show no objects, so NMS is first tried with a threshold that lets some boxes through."""
        from utils.exporting.onnx_nms import with_nms  # imports onnx, which is an extra

        settings = NmsSettings(options.conf_thres, options.iou_thres, options.max_det, agnostic=options.agnostic_nms)
        graph, predictions = draft.read_bytes(), load_exported(draft, self.device)(self.images)
        for tried in replace(settings, conf=lenient_threshold(predictions)), settings:
            draft.write_bytes(with_nms(graph, tried))
            with silence():
                check_detections(load_exported(draft, self.device)(self.images), predictions, tried)
