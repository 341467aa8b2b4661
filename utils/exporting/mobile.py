"""The formats for phones and small boards: NCNN and LiteRT (TensorFlow Lite), each through its maker's converter."""

import copy
import io
import re
import subprocess
import tempfile
import warnings
import zipfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.common import Focus
from models.levels import OBJECTNESS, decode_boxes
from models.yolo import Model
from utils.exporting.writers import metadata_of
from utils.inference.backends import NCNN_METADATA, TFLITE_METADATA, quiet_tracing
from utils.inference.runtime import LoadedModel
from utils.options.export import ExportOptions
from utils.yaml_file import write_yaml


class _FixedSize(nn.Module):
    """A copy of a model that gives its decoded boxes for one input size.

    The converters take tensors of at most four dimensions, and need the grid of cells as a constant.
    """

    def __init__(self, model: Model, height: int, width: int) -> None:
        super().__init__()
        self.network = copy.deepcopy(model).fuse().requires_grad_(False)
        for block in self.network.modules():
            if type(block) is Focus and block.conv.conv.groups == 1:
                _without_slices(block)
        head = self.network.head
        head.forward = head.predict  # type: ignore[method-assign]  # the model now ends at the logits
        self.counts, self.strides = (head.na, head.no), [int(stride) for stride in head.stride]
        for level, stride in enumerate(self.strides):
            cells = torch.cartesian_prod(torch.arange(height // stride), torch.arange(width // stride)).flip(1)
            self.register_buffer(f"cells{level}", cells.float().view(1, 1, -1, 2))
            self.register_buffer(f"anchors{level}", head.anchors[level].view(1, -1, 1, 2).clone())
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        levels = []
        for level, (output, stride) in enumerate(zip(self.network(images), self.strides, strict=True)):
            # (batch, anchors, cells, 5 + nc)
            logits = output.reshape(output.shape[0], *self.counts, -1).transpose(2, 3)
            centres, sizes = decode_boxes(logits, self.get_buffer(f"anchors{level}"))
            boxes = (centres + self.get_buffer(f"cells{level}")) * stride, sizes * stride
            levels.append(torch.cat([*boxes, logits[..., OBJECTNESS:].sigmoid()], 3).flatten(1, 2))
        return torch.cat(levels, 1)


class _AsTflite(_FixedSize):
    """With the layout of YOLOv5's .tflite files: channels last, and boxes as shares of the width and the height."""

    def __init__(self, model: Model, height: int, width: int) -> None:
        super().__init__(model, height, width)
        self.register_buffer("units", 1 / torch.tensor([width, height] * 2 + [1] * (model.head.no - OBJECTNESS)))

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.permute(0, 3, 1, 2)) * self.get_buffer("units")


def _without_slices(block: Focus) -> None:
    """NCNN has no slice with a step. Pixel unshuffle gives the same pixels in another order, as does the kernel."""
    convolution = block.conv.conv
    by_phase = convolution.weight.unflatten(1, (2, 2, -1))  # (out, column, row, channel, height, width)
    convolution.weight.data = by_phase.transpose(1, 3).flatten(1, 3)
    block.forward = lambda x: block.conv(functional.pixel_unshuffle(x, 2))  # type: ignore[method-assign]


def write_ncnn(network: LoadedModel, images: Tensor, folder: Path, options: ExportOptions) -> None:
    import pnnx

    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, quiet_tracing():
        traced = torch.jit.trace(_FixedSize(network.model, *images.shape[2:]), images, check_trace=False)
        Path(scratch, "model.pt").write_bytes(traced.save_to_buffer())
        # Its Python wrapper ignores a failure, prints a long log, and runs a script that the converter has written.
        line = [pnnx.EXEC_PATH, "model.pt", f"inputshape={list(images.shape)}", f"fp16={options.half:d}"]
        result = subprocess.run(line, cwd=scratch, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise ValueError(f"pnnx ended with status {result.returncode}: {result.stderr[-200:]}")
        # A line starts with its layer's type. What pnnx could not convert keeps a name of torch's, such as F.gelu.
        layers = Path(scratch, "model.ncnn.param").read_text("utf-8")
        if lacking := sorted(set(re.findall(r"^\w+[.:]\S+", layers, re.MULTILINE))):
            raise ValueError(f"NCNN has no layer for {', '.join(lacking)}")
        folder.mkdir()
        for name in "model.ncnn.param", "model.ncnn.bin":
            Path(scratch, name).replace(folder / name)
    write_yaml(folder / NCNN_METADATA, metadata_of(network, images))


def write_tflite(network: LoadedModel, images: Tensor, path: Path, options: ExportOptions) -> None:
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):  # it prints each of its steps
        import litert_torch

        model = _AsTflite(network.model, *images.shape[2:])
        litert_torch.convert(model, (images.permute(0, 2, 3, 1).contiguous(),)).export(str(path))
    with zipfile.ZipFile(path, "a") as archive:  # the format allows a zip of files at its end
        archive.writestr(TFLITE_METADATA, repr(metadata_of(network, images)))
