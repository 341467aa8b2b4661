"""What turns a batch of canvases into candidate boxes: a network, an exported file, or an ensemble of them."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.common import Conv
from models.levels import Level
from models.yolo import Model
from utils.boxes import PAD_VALUE, round_up, xyxy2xywh
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.console import warn
from utils.devices import memory_format
from utils.errors import UserError
from utils.files import user_path
from utils.inference.fused import fuse_activations
from utils.inference.preprocessing import Preprocessing


class Candidates(NamedTuple):
    rows: list[Tensor]  # for each image, (n, 5 + nc) xywh in canvas pixels, objectness and class probabilities
    levels: Sequence[Level] = ()  # a single network's logits, from which a loss can be computed


class Runtime(Protocol):
    names: list[str]
    stride: int  # canvas sides are multiples of this
    device: torch.device
    input_size: tuple[int, int] | None  # None where any size will do
    batch_size: int | None  # likewise
    preprocessing: Preprocessing

    def candidates(self, batch: np.ndarray, conf: float) -> Candidates:
        """The predictions for (b, h, w, 3) uint8 canvases whose objectness is above `conf`."""
        ...


class LoadedModel(NamedTuple):
    """What inference needs of a checkpoint."""

    model: Model
    preprocessing: Preprocessing = Preprocessing()


class _View(NamedTuple):
    """One pass of test-time augmentation."""

    scale: float
    mirrored: bool
    levels: slice  # of the levels, finest first


# The largest objects are left to the smaller views, and the smallest to the larger ones.
_FULL_SIZE_LEVELS = slice(None, -1)
_SMALLER_VIEWS = (_View(0.83, True, slice(None)), _View(0.67, False, slice(1, None)))


class NetworkRuntime:
    """Runs a copy of `model` that is prepared for speed, and decodes only the cells whose objectness passes."""

    input_size: tuple[int, int] | None = None
    batch_size: int | None = None

    def __init__(
        self,
        model: Model,
        device: torch.device,
        preprocessing: Preprocessing | None = None,
        *,
        half: bool = False,
        augment: bool = False,
    ) -> None:
        if half and device.type == "cpu":
            warn("--half needs a GPU. The CPU runs in float32")
        self.dtype = torch.float16 if half and device.type != "cpu" else torch.float32
        self.network = copy.deepcopy(model).eval().to(device)
        self._unfused = [(one, one.bn, one.conv.bias) for one in self.network.modules() if isinstance(one, Conv)]
        _prepare(self.network, device, self.dtype)
        if device.type == "cpu":
            fuse_activations(self.network)
        self.names, self.stride, self.device = list(model.names), int(model.stride.max()), device
        self.augment, self.preprocessing = augment, preprocessing or Preprocessing()
        self._finest_first: list[int] = model.stride.argsort().tolist()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take a state dict of the model that this was made from, as after each epoch of training."""
        for block, norm, bias in self._unfused:
            block.bn, block.conv.bias = norm, bias
        self.network.float().load_state_dict(weights)
        _prepare(self.network, self.device, self.dtype)

    @torch.inference_mode()
    def candidates(self, batch: np.ndarray, conf: float) -> Candidates:
        images = network_input(batch, self.device, self.dtype)
        levels = self.network(images, lazy=True)
        found = [self._decode(levels, conf, _FULL_SIZE_LEVELS if self.augment else slice(None))]
        if self.augment:
            found += [self._look_again(images, view, conf) for view in _SMALLER_VIEWS]
        return Candidates(_join(found), levels)

    def _decode(self, levels: Sequence[Level], conf: float, part: slice) -> list[Tensor]:
        found = []
        for index in self._finest_first[part] or self._finest_first:  # a lone level is never left out
            passing = levels[index].objectness.float().sigmoid() > conf
            image, anchor, row, column = passing.nonzero(as_tuple=True)
            logits = levels[index].at(image, anchor, row, column)
            rows = self.network.head.decode(logits, index, anchor, row, column)
            found.append(rows.split(image.bincount(minlength=len(passing)).tolist()))
        return _join(found)

    def _look_again(self, images: Tensor, view: _View, conf: float) -> list[Tensor]:
        """The candidates of a smaller view, in the pixels of `images`."""
        height, width = images.shape[2:]
        rows, columns = int(height * view.scale), int(width * view.scale)
        small = functional.interpolate(images.flip(3) if view.mirrored else images, (rows, columns), mode="bilinear")
        padding = 0, round_up(columns, self.stride) - columns, 0, round_up(rows, self.stride) - rows
        levels = self.network(functional.pad(small, padding, value=PAD_VALUE / 255), lazy=True)
        found = self._decode(levels, conf, view.levels)
        for boxes in found:
            boxes[:, 0:4:2] *= width / columns
            boxes[:, 1:4:2] *= height / rows
            if view.mirrored:
                boxes[:, 0] = width - boxes[:, 0]
        return found


def _prepare(network: Model, device: torch.device, dtype: torch.dtype) -> None:
    """Fold the batch norms, and choose the kernels' type and layout, in place."""
    network.fuse().requires_grad_(False)
    # Buffers, and so the anchors, stay in float32. A batch norm that was not fused must match its statistics.
    for module in (module for module in network.modules() if not isinstance(module, nn.BatchNorm2d)):
        for parameter in module.parameters(recurse=False):
            layout = memory_format(device) if parameter.ndim == 4 else torch.preserve_format
            parameter.data = parameter.data.to(dtype, memory_format=layout)


class ExportedRuntime:
    """Runs a file that export.py wrote."""

    def __init__(self, path: Path, device: torch.device, *, dnn: bool = False) -> None:
        from utils.inference.exported import load_exported

        self.exported = load_exported(path, device, dnn=dnn)
        self.names, self.stride, self.device = list(self.exported.names), self.exported.stride, device
        self.input_size, self.batch_size = self.exported.input_size, self.exported.batch_size
        self.preprocessing = self.exported.preprocessing

    @torch.inference_mode()
    def candidates(self, batch: np.ndarray, conf: float) -> Candidates:
        output = self.exported(network_input(batch, self.device, torch.float32))
        predictions = self._as_predictions(output, len(batch)) if self.exported.has_nms else list(output)
        return Candidates([rows[rows[:, 4] > conf] for rows in predictions])

    def _as_predictions(self, detections: Tensor, images: int) -> list[Tensor]:
        """From the (n, 7) image, xyxy, confidence and class that a file with its own NMS returns."""
        classes = functional.one_hot(detections[:, 6].long(), len(self.names))
        rows = torch.cat([xyxy2xywh(detections[:, 1:5]), detections[:, 5:6], classes], 1)
        return [rows[detections[:, 0] == image] for image in range(images)]


class Ensemble:
    """Pools the candidates of several runtimes, so that NMS keeps the most confident box of each object."""

    def __init__(self, members: Sequence[Runtime]) -> None:
        self.members = members
        self.names, self.device = members[0].names, members[0].device
        self.stride = max(member.stride for member in members)
        sizes = {member.input_size for member in members} - {None}
        batch_sizes = {member.batch_size for member in members} - {None}
        if any(member.names != self.names for member in members):
            raise UserError("The weights of an ensemble must have the same classes, in the same order")
        if len(sizes) > 1 or len(batch_sizes) > 1 or any(side % self.stride for size in sizes for side in size or ()):
            raise UserError("The models of an ensemble must take the same input. Export them with --dynamic")
        self.input_size, self.batch_size = next(iter(sizes), None), next(iter(batch_sizes), None)
        scales = {member.preprocessing.pixel_scale for member in members} - {None}
        if len(scales) > 1:
            raise UserError("The models of an ensemble must have been trained with one scale for 16-bit pixels")
        largest = max((member.preprocessing.size(None, self.stride) for member in members), key=max)
        is_known = any(member.preprocessing.imgsz for member in members)
        tile = min({member.preprocessing.tile for member in members} - {0}, default=0)
        self.preprocessing = Preprocessing(largest if is_known else None, next(iter(scales), None), tile)

    def candidates(self, batch: np.ndarray, conf: float) -> Candidates:
        found = [member.candidates(batch, conf).rows for member in self.members]
        return Candidates(_join([[rows.to(self.device) for rows in images] for images in found]))


def load_runtime(
    weights: Sequence[str], device: torch.device, *, half: bool = False, augment: bool = False, dnn: bool = False
) -> Runtime:
    """The runtime for checkpoints, stock names and exported files. Several are an ensemble."""
    return make_runtime([open_weights(name) for name in weights], device, half=half, augment=augment, dnn=dnn)


def open_weights(name: str | Path) -> LoadedModel | Path:
    """A checkpoint's model, or the path of an exported one."""
    from utils.inference.exported import is_exported

    path = user_path(name)
    if is_exported(path):
        return path
    checkpoint = load_checkpoint(name)
    return LoadedModel(build_model(checkpoint), Preprocessing.of(checkpoint))


def make_runtime(
    models: Sequence[LoadedModel | Path], device: torch.device, *, half: bool, augment: bool, dnn: bool
) -> Runtime:
    members: list[Runtime] = []
    if dnn and not any(isinstance(model, Path) and model.suffix.lower() == ".onnx" for model in models):
        raise UserError("--dnn runs ONNX files. Make one with export.py --include onnx")
    for model in models:
        if isinstance(model, LoadedModel):
            members.append(NetworkRuntime(model.model, device, model.preprocessing, half=half, augment=augment))
        elif augment:
            raise UserError(f"--augment needs .pt weights, and {model} is an exported model")
        else:
            members.append(ExportedRuntime(model, device, dnn=dnn))
    return members[0] if len(members) == 1 else Ensemble(members)


def network_input(batch: np.ndarray, device: torch.device, dtype: torch.dtype) -> Tensor:
    """From (b, h, w, 3) uint8 to (b, 3, h, w) in [0, 1]. Only the bytes cross to the device."""
    images = torch.from_numpy(batch).to(device).permute(0, 3, 1, 2)
    return images.to(dtype, memory_format=memory_format(device)).div_(255)


def _join(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each image's rows from all `parts`, which each hold one tensor an image."""
    return list(parts[0]) if len(parts) == 1 else [torch.cat(rows) for rows in zip(*parts, strict=True)]
