"""detect.py's work. The network has the main thread; frames are read ahead of it, and results written behind it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from utils.console import say, warn
from utils.detection.detections import Detections
from utils.detection.features import FeatureRecorder
from utils.detection.outputs import Outputs, protect_sources
from utils.devices import select_device
from utils.errors import UserError
from utils.files import new_run_folder
from utils.inference.classes import ClassMap, map_classes
from utils.inference.nms import NmsSettings
from utils.inference.predictor import Predictor
from utils.inference.runtime import load_runtime
from utils.inference.thresholds import class_thresholds, read_thresholds
from utils.media.background import RunBehind
from utils.media.frames import BATCH_FRAMES, FrameReader
from utils.media.sources import find_sources
from utils.media.video import Frame
from utils.options.detect import DetectOptions
from utils.wording import counted, listed

STILL_SECONDS = 1.0  # that --view-img shows each image for, all in one window


def detect(options: DetectOptions) -> Path:
    """Returns the run's folder. Sources that cannot be read raise one UserError, once all the others are done."""
    sources = find_sources(options.source)
    if options.exist_ok:
        protect_sources(options.project / options.name, sources)
    faults: list[str] = []

    def report(fault: UserError) -> None:
        warn(str(fault))
        faults.append(str(fault))

    with ExitStack() as stack:
        viewer = None
        if options.view_img:
            from utils.reports.viewer import Viewer

            viewer = stack.enter_context(Viewer())
        predictor = _predictor(options)
        if options.visualize and predictor.tile:
            raise UserError("--visualize draws the features of one view of each image. Add --tile 0")
        recorder = FeatureRecorder(predictor.runtime) if options.visualize else None

        folder = new_run_folder(options.project, options.name, options.exist_ok)
        outputs = stack.enter_context(Outputs(folder, sources, options))
        writer = stack.enter_context(RunBehind(BATCH_FRAMES))
        reader = FrameReader(options.vid_stride, predictor.runtime.preprocessing.pixel_scale, report)
        batches = stack.enter_context(closing(reader.batches(sources)))
        count = 0
        try:
            for frame, found in _predict(predictor, batches, one_by_one=bool(recorder or viewer)):
                writer.submit(partial(outputs.write, frame, found))
                count += 1
                title = frame.source.shown + ("" if frame.number is None else f" frame {frame.number}")
                say(f"{title}: {found.summary()}")
                if recorder:
                    recorder.save(folder / "features" / frame.stem)
                if viewer:
                    window, seconds = ("", STILL_SECONDS) if frame.number is None else (frame.source.stem, 0.001)
                    viewer.show(window, title, outputs.picture(found), seconds)
                    if viewer.closed:
                        break
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"The results so far are in {folder}") from None

    if reader.multipage:
        warn(f"Only the first page was read of {counted(reader.multipage, 'image')} with several pages")
    predictor.report_cap("--max-det")
    if count:
        network, nms = (1000 * spent / count for spent in (predictor.seconds.inference, predictor.seconds.nms))
        say(f"Speed: {network:.1f} ms inference and {nms:.1f} ms NMS an image. Results are in {folder}")
    if faults:
        raise UserError(f"{len(faults)} of {counted(len(sources), 'source')} could not be read:\n{listed(faults)}")
    return folder


def _predictor(options: DetectOptions) -> Predictor:
    device = select_device(options.device)
    runtime = load_runtime(options.weights, device, half=options.half, augment=options.augment, dnn=options.dnn)
    classes = ClassMap.in_order(runtime.names)
    if options.data:
        from utils.datasets.description import read_names

        classes = map_classes(runtime.names, read_names(options.data), options.data)
    class_conf = None
    if file := options.thresholds:
        class_conf = class_thresholds(read_thresholds(file), classes, runtime.names, options.conf_thres, file)
    settings = NmsSettings(
        conf=options.conf_thres,
        iou=options.iou_thres,
        max_det=options.max_det,
        classes=options.classes,
        agnostic=options.agnostic_nms,
        kind=options.nms,
        class_conf=class_conf,
    )
    size = runtime.preprocessing.announce_size(options.imgsz, runtime.stride, runtime.input_size)
    return Predictor(runtime, settings, size, classes=classes, tile=runtime.preprocessing.announce_tile(options.tile))


def _predict(
    predictor: Predictor, batches: Iterable[list[Frame]], one_by_one: bool
) -> Iterator[tuple[Frame, Detections]]:
    for batch in batches:
        for frames in [[frame] for frame in batch] if one_by_one else [batch]:
            for frame, rows in zip(frames, predictor([frame.image for frame in frames]), strict=True):
                yield frame, Detections(frame.image, rows, predictor.names)
