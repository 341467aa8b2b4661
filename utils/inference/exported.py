"""An exported model of any format, with the names, stride and input size that it carries."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from utils.console import warn
from utils.errors import UserError
from utils.inference.backends import (
    Backend,
    open_ncnn,
    open_onnx,
    open_onnx_with_opencv,
    open_openvino,
    open_tflite,
    open_torchscript,
)
from utils.inference.preprocessing import Preprocessing

OPENVINO_SUFFIX, NCNN_SUFFIX = "_openvino_model", "_ncnn_model"
ASSUMED_STRIDE = 64  # for a file that does not say: right for models of three levels and of four

_OPENERS = {
    ".onnx": open_onnx,
    ".torchscript": open_torchscript,
    ".xml": open_openvino,
    OPENVINO_SUFFIX: open_openvino,
    NCNN_SUFFIX: open_ncnn,
    ".tflite": open_tflite,
}


class Exported:
    """Called with float32 (batch, 3, height, width) images in [0, 1].

    It gives float32 (batch, boxes, 5 + nc); or, where it `has_nms`, (n, 7) rows of image, xyxy, confidence and class.
    """

    def __init__(self, path: Path, backend: Backend) -> None:
        self.path, self._run = path, backend.run
        self.batch_size, _, height, width = backend.shape
        self.input_size = (height, width) if height and width else None
        self.stride = int(backend.metadata.get("stride") or math.gcd(ASSUMED_STRIDE, height or 0, width or 0))
        sides, scale = backend.metadata.get("imgsz"), backend.metadata.get("pixel_scale")
        tile = int(backend.metadata.get("tile") or 0)
        self.preprocessing = Preprocessing(sides and (int(sides[0]), int(sides[1])), scale and float(scale), tile)
        self.has_nms = "nms_conf" in backend.metadata
        if self.has_nms:
            warn(
                f"{path.name} ends in its own NMS, at confidence {backend.metadata['nms_conf']}. "
                "Looser thresholds cannot bring back what that drops, so its mAP is lower than the model's"
            )
        names = backend.metadata.get("names")
        if names is None:  # YOLOv5 v6.1 embeds none
            warn(f"{path} carries no class names, so its classes are numbered. --data names them")
            size = self.input_size or (self.stride, self.stride)
            names = range(self._run(torch.zeros(self.batch_size or 1, 3, *size)).shape[2] - 5)
        if isinstance(names, dict):  # by class number, which JSON turns into text
            names = [names[key] for key in sorted(names, key=int)]
        self.names = [str(name) for name in names]

    def __call__(self, images: Tensor) -> Tensor:
        with failing_as(f"{self.path} could not be run on an input of {tuple(images.shape)}"):
            output = self._run(images).float()
        expected = (2, 7) if self.has_nms else (3, 5 + len(self.names))
        if (output.ndim, output.shape[-1]) != expected:
            raise UserError(f"{self.path} is not a YOLOv5 detector: its output has the shape {tuple(output.shape)}")
        return output


def is_exported(path: Path) -> bool:
    return path.name.lower().endswith(tuple(_OPENERS))


def load_exported(path: Path, device: torch.device, *, dnn: bool = False) -> Exported:
    """Open a path that `is_exported`. With `dnn`, ONNX is run by OpenCV instead of ONNX Runtime."""
    if not path.exists():
        raise UserError(f"{path} does not exist. export.py makes such files from .pt weights")
    opener = next(opener for ending, opener in _OPENERS.items() if path.name.lower().endswith(ending))
    if dnn and opener is open_onnx:
        opener = open_onnx_with_opencv
    with failing_as(f"{path} is damaged, or is not an exported detector"):
        return Exported(path, opener(path, device))


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """Each runtime has its own exception types, with no base in common."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{message} ({' '.join(str(error).split()):.300})") from None
