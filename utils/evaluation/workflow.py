"""val.py from start to end. torch is imported late, so the painter and the image reader work while it loads."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from utils.boxes import round_up
from utils.console import say, warn
from utils.datasets.scan import load_dataset
from utils.datasets.split import OVERLAP_NOTE, Dataset
from utils.datasets.summary import describe_pixel_scale
from utils.errors import UserError
from utils.evaluation.reader import ImageReader
from utils.files import new_run_folder
from utils.options.inference import DEFAULT_IMGSZ
from utils.options.val import ValOptions
from utils.reports.painter import Painter

if TYPE_CHECKING:
    from utils.evaluation.validation import Validation, Validator
    from utils.inference.classes import ClassMap
    from utils.inference.nms import NmsSettings
    from utils.inference.runtime import Runtime

Result = tuple[tuple[float, ...], np.ndarray, tuple[float, float, float]]

USUAL_STRIDE = 32
BRIEF_FROM_CLASSES = 50
STUDY_SIZES = range(256, 1537, 128)


def validate(options: ValOptions) -> Result | list[Result]:
    with nullcontext() if options.noplots or options.map_only or options.task == "speed" else Painter() as painter:
        name = "val" if options.is_series else options.task
        is_submission = name == "test" and options.save_json  # a challenge keeps its test labels to itself
        dataset = load_dataset(
            options.data,
            [name],
            single_cls=options.single_cls,
            skip_bad=options.skip_bad,
            needs_labels=not is_submission,
        )
        if dataset.splits[name].content_keys is not None:
            from utils.evaluation.unseen import without_trained_images

            dataset = without_trained_images(dataset, options.weights)
        split = dataset.splits[name]
        if not split.ordinary.any():
            warn(f"The {name} split has no objects, so every figure is 0")
        task = _series if options.is_series else _single
        return task(options, dataset, ImageReader(split, options.workers), painter)


def _single(options: ValOptions, dataset: Dataset, reader: ImageReader, painter: Painter | None) -> Result:
    likely = round_up(options.imgsz or DEFAULT_IMGSZ, USUAL_STRIDE)
    with reader.reading_ahead((likely, likely)):
        from utils.evaluation.outputs import print_diagnosis, print_notes, print_table, save_validation
        from utils.evaluation.predictions import category_ids, protect_labels, write_coco_results, write_labels
        from utils.evaluation.validation import DETECT_NMS

        runtime, classes = _load(options, options.weights, dataset)
    side = _side(runtime, options.imgsz)
    folder = new_run_folder(options.project, options.name, options.exist_ok)
    if as_labels := options.save_txt or options.save_conf:
        protect_labels(folder)
    dataset.list_skipped(folder)

    validator = _validator(options, dataset, reader, runtime, classes, side)
    validation = validator(runtime)
    if not options.map_only:
        reader.use_pixel_scale(runtime.preprocessing.pixel_scale)  # detect.py knows no dataset
        validation = validator.as_detected(runtime, validation, _settings(options, DETECT_NMS))
        if options.augment:
            validation = replace(validation, detect_flags=f"--augment {validation.detect_flags}")
    per_class = options.verbose or len(dataset.names) < BRIEF_FROM_CLASSES
    print_table(validation.metrics, per_class)
    print_notes(validator, validation)
    say("Milliseconds an image: {:.1f} preparing, {:.1f} inference, {:.1f} NMS".format(*validation.times))

    if diagnosis := save_validation(folder, validator, validation, painter, options.min_precision):
        print_diagnosis(diagnosis, per_class)
    if as_labels:
        write_labels(folder, reader.split, validation.detections, with_confidence=options.save_conf)
    if options.save_json:
        path = folder / f"{Path(options.weights[0]).stem}_predictions.json"
        write_coco_results(path, reader.split, validation.detections, category_ids(dataset, options.task))
    say(f"Results are in {folder}")
    return _result(validation)


def _series(options: ValOptions, dataset: Dataset, reader: ImageReader, painter: Painter | None) -> list[Result]:
    """The tasks speed and study: each of the weights by itself, at each size."""
    from utils.evaluation.outputs import Pass, save_series

    loaded = [_load(options, [weights], dataset) for weights in options.weights]
    if options.task == "study" and any(runtime.input_size for runtime, _ in loaded):
        raise UserError("--task study changes the image size. Use .pt weights, or export with --dynamic")
    folder = new_run_folder(options.project, options.name, options.exist_ok)
    dataset.list_skipped(folder)
    passes, results = [], []
    for weights, (runtime, classes) in zip(options.weights, loaded, strict=True):
        for imgsz in STUDY_SIZES if options.task == "study" else [options.imgsz]:
            side = _side(runtime, imgsz)
            say(f"{weights} at {side} pixels")
            validation = _validator(options, dataset, reader, runtime, classes, side)(runtime)
            passes.append(Pass(weights, side, validation.metrics, validation.times))
            results.append(_result(validation))
    save_series(folder / options.task, passes, painter)
    if reader.split.overlaps_train:
        warn(OVERLAP_NOTE)
    say(f"Results are in {folder}")
    return results


def _load(options: ValOptions, weights: Sequence[str], dataset: Dataset) -> tuple[Runtime, ClassMap]:
    from utils.devices import select_device
    from utils.inference.classes import ClassMap, map_classes
    from utils.inference.runtime import load_runtime

    device = select_device(options.device)
    runtime = load_runtime(weights, device, half=options.half, augment=options.augment, dnn=options.dnn)
    if options.single_cls:
        return runtime, ClassMap(dataset.names, [0] * len(runtime.names), merged=runtime.names)
    return runtime, map_classes(runtime.names, dataset.names, dataset.description)


def _validator(
    options: ValOptions, dataset: Dataset, reader: ImageReader, runtime: Runtime, classes: ClassMap, imgsz: int
) -> Validator:
    from utils.evaluation.validation import VAL_NMS, Validator
    from utils.inference.nms import NmsSettings

    usual = replace(VAL_NMS, conf=NmsSettings.conf, iou=NmsSettings.iou) if options.task == "speed" else VAL_NMS
    settings = _settings(options, usual)
    if settings.conf > usual.conf:
        warn(f"--conf-thres {settings.conf:g} cuts the curves short, so mAP is lower than at the usual {usual.conf:g}")
    reader.use_pixel_scale(pixel_scale := runtime.preprocessing.pixel_scale or dataset.pixel_scale)
    if pixel_scale and dataset.pixel_scale:
        say(describe_pixel_scale(pixel_scale))
    return Validator(
        reader.split,
        classes.names,
        imgsz=imgsz,
        batch_size=options.batch_size,
        settings=settings,
        fixed_limit=options.max_det is not None,
        reader=reader,
        classes=classes,
        tile=runtime.preprocessing.announce_tile(options.tile),
    )


def _settings(options: ValOptions, usual: NmsSettings) -> NmsSettings:
    return replace(
        usual,
        conf=usual.conf if options.conf_thres is None else options.conf_thres,
        iou=usual.iou if options.iou_thres is None else options.iou_thres,
        max_det=options.max_det or usual.max_det,
        agnostic=options.single_cls,
        multi_label=usual.multi_label and not options.single_cls,
        kind=options.nms,
    )


def _side(runtime: Runtime, imgsz: int | None) -> int:
    """The long side at which `runtime` sees the images."""
    return max(runtime.preprocessing.announce_size([imgsz] if imgsz else None, runtime.stride, runtime.input_size))


def _result(validation: Validation) -> Result:
    metrics = validation.metrics
    figures = metrics.precision, metrics.recall, metrics.map50, metrics.map, *validation.losses
    return figures, metrics.class_maps, validation.times
