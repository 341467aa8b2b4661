"""The Python API: a loaded model that takes images as they come, and returns their detections."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any, Self

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeInt, PositiveInt

from models.yolo import Model
from utils.console import say, silence
from utils.detection.detections import Detections
from utils.detection.results import Names, Results
from utils.devices import select_device
from utils.errors import UserError
from utils.files import user_path
from utils.inference.classes import ClassMap
from utils.inference.nms import NmsSettings
from utils.inference.predictor import Predictor
from utils.inference.preprocessing import size_text
from utils.inference.runtime import LoadedModel, NetworkRuntime, Runtime, make_runtime, open_weights
from utils.inference.thresholds import class_thresholds, read_thresholds
from utils.media.frames import MAX_IMAGE_DOWNLOAD
from utils.media.images import read_image, to_rgb
from utils.media.names import safe_name, unique_names
from utils.media.urls import fetched, file_name, is_url, public_part
from utils.options.base import Fraction, OneOrMore, Options
from utils.options.inference import NmsKind, Sides, TileSide
from utils.plugins import load_plugins
from utils.wording import counted

Device = str | int | torch.device | None
ImageLike = str | Path | np.ndarray | Image.Image
Files = str | Path | Sequence[str | Path]


def load(
    weights: Files = "yolov5s.pt",
    *,
    device: Device = None,
    half: bool = False,
    dnn: bool = False,
    verbose: bool = True,
    plugin: Files = (),
) -> "Detector":
    """A detector from a checkpoint, a stock name such as `yolov5n.pt`, or an exported model. A list is an ensemble.

    `plugin` names the Python files that register the model's own blocks.
    """
    load_plugins(plugin)
    names = [weights] if isinstance(weights, str | Path) else list(weights)
    if not names:
        raise UserError("load() needs weights, such as 'yolov5s.pt'")
    with silence(not verbose):
        detector = Detector([open_weights(name) for name in names], device, half=half, dnn=dnn)
        classes, size = counted(len(detector.names), "class"), size_text(detector.imgsz)
        tiles = f", tiles of {detector.tile} pixels" if detector.tile else ""
        say(f"Loaded {', '.join(map(str, names))}: {classes}, image size {size}{tiles}, on {detector.device}")
    return detector


def as_device(device: Device) -> torch.device:
    return select_device("" if device is None else str(device))


class _Settings(Options):
    """Checks a Detector's attributes, which users set freely."""

    conf: Fraction
    iou: Fraction
    max_det: PositiveInt
    classes: Annotated[list[NonNegativeInt], OneOrMore] | None
    agnostic: bool
    multi_label: bool
    nms: NmsKind
    size: Sides
    tile: TileSide | None


class Detector:
    """Call it with an image or a list of them. The attributes below may be changed between calls."""

    Error = UserError  # for `except`: a model from torch.hub comes from a package with no fixed name

    conf: float = NmsSettings.conf
    iou: float = NmsSettings.iou
    max_det: int = NmsSettings.max_det
    classes: Collection[int] | int | None = None
    agnostic: bool = False
    multi_label: bool = False
    nms: NmsKind = "iou"

    def __init__(
        self, models: Sequence[LoadedModel | Path], device: Device = None, *, half: bool = False, dnn: bool = False
    ) -> None:
        self._models, self._half, self._dnn = models, half, dnn
        self._thresholds: dict[Any, Any] = {}
        self.to(device)
        runtime = self._runtime()
        self.names: Sequence[str] = Names(runtime.names)
        self.stride, self.imgsz = runtime.stride, runtime.preprocessing.size(None, runtime.stride, runtime.input_size)
        self.tile: int | None = runtime.preprocessing.tile

    def __call__(
        self,
        images: ImageLike | Sequence[ImageLike],
        size: int | tuple[int, int] | None = None,
        augment: bool = False,
        tile: int | None = None,
    ) -> Results:
        """Images are paths, URLs, PIL images or RGB arrays.

        Each is fitted within `size`, one number or (height, width). The default is `imgsz`, the training size. With
        `tile`, or the attribute of that name, large images are also seen in tiles of that many pixels.
        """
        values = {name: getattr(self, name) for name in _Settings.model_fields.keys() - {"size", *Options.model_fields}}
        if isinstance(self.classes, set | range | np.ndarray | torch.Tensor):
            values["classes"] = list(self.classes) if isinstance(self.classes, set | range) else self.classes.tolist()
        runtime, names = self._runtime(augment), Names(self.names)
        if len(names) != len(runtime.names):
            raise UserError(f"The model has {counted(len(runtime.names), 'class')}, but names has {len(names)}")
        values |= {"size": self.imgsz if size is None else size, "tile": self.tile if tile is None else tile}
        chosen = _Settings.from_keywords(values)
        class_conf = None
        if self.thresholds:
            classes = ClassMap.in_order(names)
            class_conf = class_thresholds(self.thresholds, classes, runtime.names, chosen.conf, "thresholds")
        plain = chosen.model_dump(exclude={"size", "tile", "nms"})
        settings = NmsSettings(kind=chosen.nms, class_conf=class_conf, **plain)
        predictor = Predictor(runtime, settings, chosen.size, tile=chosen.tile or 0)

        given, start = list(images) if isinstance(images, list | tuple) else [images], time.perf_counter()
        pixels = [_read(image, runtime.preprocessing.pixel_scale) for image in given]
        found = [Detections(image, rows, names) for image, rows in zip(pixels, predictor(pixels), strict=True)]
        inference, nms = predictor.seconds.inference, predictor.seconds.nms
        seconds = time.perf_counter() - start - inference - nms, inference, nms
        predictor.report_cap("max_det")

        files = unique_names(PurePath(f"{_stem(image) or f'image{index}'}.jpg") for index, image in enumerate(given))
        canvas = np.max([(0, 0), *(predictor.letterbox(image.shape[:2]).padded for image in pixels)], 0).tolist()
        return Results(
            found,
            list(map(str, files)),
            names,
            [path for path in map(_path, given) if path],
            times=tuple(1000 * part / max(len(given), 1) for part in seconds),
            shape=(len(given), 3, *canvas),
        )

    @property
    def thresholds(self) -> dict[Any, Any]:
        """The classes that have a confidence of their own, by name or number. Set it to a dict or to a YAML file."""
        return self._thresholds

    @thresholds.setter
    def thresholds(self, given: Mapping[Any, Any] | str | Path | None) -> None:
        if not isinstance(given, Mapping | str | Path | None):
            raise UserError("thresholds takes a file such as thresholds.yaml, or a dict such as {'person': 0.4}")
        self._thresholds = read_thresholds(given) if isinstance(given, str | Path) else dict(given or {})

    @property
    def model(self) -> Model:
        """The network that runs: fused, on `device`, and for inference only."""
        if not isinstance(runtime := self._runtime(), NetworkRuntime):
            raise AttributeError("An exported model or an ensemble has no single network")
        return runtime.network

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return self.model.parameters()

    def to(self, device: Device) -> Self:
        self.device = as_device(device)
        self._runtimes: dict[bool, Runtime] = {}  # without and with augmentation, each made on first use
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int = 0) -> Self:
        return self.to(device)

    def half(self) -> Self:
        self._half = True
        return self.to(self.device)

    def float(self) -> Self:
        self._half = False
        return self.to(self.device)

    def eval(self) -> Self:
        """A detector is never in training mode."""
        return self

    def _runtime(self, augment: bool = False) -> Runtime:
        if augment not in self._runtimes:
            runtime = make_runtime(self._models, self.device, half=self._half, augment=augment, dnn=self._dnn)
            self._runtimes[augment] = runtime
        return self._runtimes[augment]


def _read(image: Any, pixel_scale: float | None) -> np.ndarray:
    if isinstance(image, np.ndarray | Image.Image):
        return to_rgb(image, pixel_scale)
    if path := _path(image):
        return read_image(path, pixel_scale=pixel_scale)
    if isinstance(image, str) and image.lower().startswith("http"):
        with fetched(image, public_part(image), MAX_IMAGE_DOWNLOAD) as path:
            return read_image(path, pixel_scale=pixel_scale)
    raise UserError(f"Pass a path, an HTTP URL, a PIL image or a NumPy array, not a {type(image).__name__}")


def _path(image: Any) -> Path | None:
    """The file that `image` comes from."""
    name = getattr(image, "filename", None) if isinstance(image, Image.Image) else image
    is_file = isinstance(name, Path) or (isinstance(name, str) and name and not is_url(name))
    return user_path(name or "").absolute() if is_file else None


def _stem(image: Any) -> str:
    name = path.name if (path := _path(image)) else file_name(image) if isinstance(image, str) else ""
    return name and safe_name(PurePath(name).stem)
