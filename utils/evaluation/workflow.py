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
from utils.datasets.split import Dataset
from utils.errors import UserError
from utils.evaluation.reader import ImageReader
from utils.files import new_run_folder
from utils.options.val import ValOptions
from utils.reports.painter import Painter

if TYPE_CHECKING:
    from utils.evaluation.validation import Validation, Validator
    from utils.inference.runtime import Runtime

Result = tuple[tuple[float, ...], np.ndarray, tuple[float, float, float]]

USUAL_STRIDE = 32
BRIEF_FROM_CLASSES = 50
STUDY_SIZES = range(256, 1537, 128)


def validate(options: ValOptions) -> Result | list[Result]:
    with nullcontext() if options.noplots or options.task == "speed" else Painter() as painter:
        name = "val" if options.is_series else options.task
        is_submission = name == "test" and options.save_json  # a challenge keeps its test labels to itself
        dataset = load_dataset(
            options.data,
            [name],
            single_cls=options.single_cls,
            skip_bad=options.skip_bad,
            needs_labels=not is_submission,
        )
        split = dataset.splits[name]
        if not split.ordinary.any():
            warn(f"The {name} split has no objects, so every figure is 0")
        task = _series if options.is_series else _single
        return task(options, dataset, ImageReader(split, options.workers), painter)


def _single(options: ValOptions, dataset: Dataset, reader: ImageReader, painter: Painter | None) -> Result:
    side = round_up(options.imgsz, USUAL_STRIDE)
    with reader.reading_ahead((side, side)):
        from utils.evaluation.outputs import print_table, save_validation
        from utils.evaluation.predictions import protect_labels, write_coco_results, write_labels

        runtime = _load(options, options.weights, dataset)
    if (side := _side(runtime, options.imgsz)) != options.imgsz and "imgsz" in options.model_fields_set:
        reason = "takes one size" if runtime.input_size else f"needs a multiple of {runtime.stride}"
        warn(f"The model {reason}, so --imgsz is {side}")
    folder = new_run_folder(options.project, options.name, options.exist_ok)
    if as_labels := options.save_txt or options.save_conf:
        protect_labels(folder)
    dataset.list_skipped(folder)

    validator = _validator(options, dataset, reader, options.imgsz)
    validation = validator(runtime)
    print_table(validation.metrics, per_class=options.verbose or len(dataset.names) < BRIEF_FROM_CLASSES)
    say("Milliseconds an image: {:.1f} preparing, {:.1f} inference, {:.1f} NMS".format(*validation.times))

    save_validation(folder, validator, validation, painter)
    if as_labels:
        write_labels(folder, reader.split, validation.detections, with_confidence=options.save_conf)
    if options.save_json:
        path = folder / f"{Path(options.weights[0]).stem}_predictions.json"
        write_coco_results(path, reader.split, validation.detections, dataset.category_ids)
    say(f"Results are in {folder}")
    return _result(validation)


def _series(options: ValOptions, dataset: Dataset, reader: ImageReader, painter: Painter | None) -> list[Result]:
    """The tasks speed and study: each of the weights by itself, at each size."""
    from utils.evaluation.outputs import Pass, save_series

    runtimes = [_load(options, [weights], dataset) for weights in options.weights]
    if options.task == "study" and any(runtime.input_size for runtime in runtimes):
        raise UserError("--task study changes the image size. Use .pt weights, or export with --dynamic")
    folder = new_run_folder(options.project, options.name, options.exist_ok)
    dataset.list_skipped(folder)
    passes, results = [], []
    for weights, runtime in zip(options.weights, runtimes, strict=True):
        for imgsz in STUDY_SIZES if options.task == "study" else [options.imgsz]:
            side = _side(runtime, imgsz)
            say(f"{weights} at {side} pixels")
            validation = _validator(options, dataset, reader, imgsz)(runtime)
            passes.append(Pass(weights, side, validation.metrics, validation.times))
            results.append(_result(validation))
    save_series(folder / options.task, passes, painter)
    say(f"Results are in {folder}")
    return results


def _load(options: ValOptions, weights: Sequence[str], dataset: Dataset) -> Runtime:
    from utils.devices import select_device
    from utils.inference.runtime import load_runtime

    device = select_device(options.device)
    runtime = load_runtime(weights, device, half=options.half, augment=options.augment, dnn=options.dnn)
    if options.single_cls:
        return runtime
    if len(runtime.names) != len(dataset.names):
        raise UserError(
            f"The class counts differ: nc is {len(runtime.names)} in {weights[0]}, and 'names' or 'nc' give "
            f"{len(dataset.names)} in {dataset.description}. Pass the --data that these weights were trained on, "
            "or --single-cls to score the boxes alone"
        )
    for index, (theirs, ours) in enumerate(zip(runtime.names, dataset.names, strict=True)):
        if theirs != ours and theirs in dataset.names:
            warn(f"Classes are compared by number, and {index} is '{theirs}' in the weights but '{ours}' in the data")
            break
    return runtime


def _validator(options: ValOptions, dataset: Dataset, reader: ImageReader, imgsz: int) -> Validator:
    from utils.evaluation.validation import VAL_NMS, Validator
    from utils.inference.nms import NmsSettings

    usual = NmsSettings() if options.task == "speed" else VAL_NMS
    settings = replace(
        VAL_NMS,
        conf=usual.conf if options.conf_thres is None else options.conf_thres,
        iou=usual.iou if options.iou_thres is None else options.iou_thres,
        max_det=options.max_det or VAL_NMS.max_det,
        agnostic=options.single_cls,
        multi_label=not options.single_cls,
        kind=options.nms,
    )
    if settings.conf > usual.conf:
        warn(f"--conf-thres {settings.conf:g} cuts the curves short, so mAP is lower than at the usual {usual.conf:g}")
    return Validator(
        reader.split,
        dataset.names,
        imgsz=imgsz,
        batch_size=options.batch_size,
        settings=settings,
        fixed_limit=options.max_det is not None,
        reader=reader,
    )


def _side(runtime: Runtime, imgsz: int) -> int:
    """The long side at which `runtime` sees the images."""
    return max(runtime.input_size or [round_up(imgsz, runtime.stride)])


def _result(validation: Validation) -> Result:
    metrics = validation.metrics
    figures = metrics.precision, metrics.recall, metrics.map50, metrics.map, *validation.losses
    return figures, metrics.class_maps, validation.times
