"""The detection head, and the network that a model YAML describes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from models.activations import model_activation
from models.architecture import Architecture
from models.common import Conv
from models.levels import OBJECTNESS, LazyLevel, decode_boxes
from models.plan import IMAGE, Plan, blamed_on, make_plan
from utils.errors import UserError
from utils.yaml_file import find_yaml, read_yaml

MAX_PARAMETERS = 1_000_000_000  # yolov5-p7 has 144 million
MAX_PADDING = 16  # cells by which a layer's output may exceed the image's side over its stride


class Detect(nn.Module):
    """One 1x1 convolution a level, giving each cell and anchor a box, an objectness and class scores."""

    anchors: Tensor  # (levels, anchors, 2) widths and heights, in cells
    stride: Tensor  # (levels,) pixels to a cell

    def __init__(
        self, nc: int, anchors: int | list[list[float]], channels: Sequence[int], strides: Sequence[float]
    ) -> None:
        super().__init__()
        self.nc, self.no, self.nl = nc, nc + 5, len(channels)
        self.na = anchors if isinstance(anchors, int) else len(anchors[0]) // 2
        self.anchors_are_placeholders = isinstance(anchors, int)
        self.register_buffer("anchors", torch.tensor(_anchors_in_cells(anchors, strides)))
        self.register_buffer("stride", torch.tensor([float(stride) for stride in strides]), persistent=False)
        self.m = nn.ModuleList(nn.Conv2d(width, self.na * self.no, 1) for width in channels)

    @torch.no_grad()
    def add_priors(self) -> None:
        """Start near the base rates: eight objects in a 640 px image, and classes equally likely."""
        for convolution, stride in zip(self.m, self.stride.tolist(), strict=True):
            bias = convolution.get_parameter("bias").view(self.na, self.no)
            bias[:, OBJECTNESS] += math.log(8 / (640 / stride) ** 2)
            bias[:, OBJECTNESS + 1 :] += math.log(0.6 / (self.nc - 0.999999))

    def set_anchors(self, pixels: Tensor) -> None:
        """Replace the anchors by (levels, anchors, 2) widths and heights in pixels."""
        self.anchors.copy_(torch.as_tensor(pixels).to(self.anchors) / self.stride.view(-1, 1, 1))
        self.anchors_are_placeholders = False

    def forward(self, features: list[Tensor], lazy: bool = False) -> Any:
        pairs = zip(features, self.m, strict=True)
        if lazy:
            return [LazyLevel(x, convolution, self.na) for x, convolution in pairs]  # type: ignore[arg-type]
        logits = [
            convolution(x).reshape(x.shape[0], self.na, self.no, *x.shape[2:]).permute(0, 1, 3, 4, 2).contiguous()
            for x, convolution in pairs
        ]
        if self.training:
            return logits
        return torch.cat([self._decode_all(values, level) for level, values in enumerate(logits)], 1), logits

    def decode(self, logits: Tensor, level: int, anchor: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """Pixel xywh and probabilities, (..., 5 + nc), from the logits at these indices, which may broadcast."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # float16 has no fractions past 1024
        centres, sizes = decode_boxes(logits, self.anchors[level][anchor].to(logits.dtype))
        cells = torch.stack([column, row], -1).type_as(logits)  # unlike `to`, this follows the device in a trace
        stride = self.stride[level].to(logits.dtype)
        return torch.cat([(centres + cells) * stride, sizes * stride, logits[..., OBJECTNESS:].sigmoid()], -1)

    def _decode_all(self, logits: Tensor, level: int) -> Tensor:
        """(batch, anchors x height x width, 5 + nc)."""
        anchor, rows, columns = (torch.arange(size, device=logits.device) for size in logits.shape[1:4])
        row, column = torch.meshgrid(rows, columns, indexing="ij")
        return self.decode(logits, level, anchor.view(-1, 1, 1), row, column).flatten(1, 3)


def _anchors_in_cells(anchors: int | list[list[float]], strides: Sequence[float]) -> list[list[tuple[float, float]]]:
    if isinstance(anchors, int):  # squares of 1 to 8 cells, the range of the stock anchors, until better are fitted
        sides = [8 ** ((index + 0.5) / anchors) for index in range(anchors)]
        return [[(side, side) for side in sides] for _ in strides]
    levels = [list(zip(sizes[::2], sizes[1::2], strict=True)) for sizes in anchors]
    first_area, last_area = (sum(map(math.prod, level)) for level in (levels[0], levels[-1]))
    if (last_area - first_area) * (strides[-1] - strides[0]) < 0:  # listed in the reverse order of the levels
        levels.reverse()
    return [[(w / stride, h / stride) for w, h in level] for level, stride in zip(levels, strides, strict=True)]


class Model(nn.Module):
    """A detector, from a YAML file, a bundled file's name, or such a file's values.

    `nc` and `anchors` replace the YAML's. With `weights`, a whole state dict, nothing is initialised at random.
    Errors name `source`.
    """

    def __init__(
        self,
        cfg: str | Path | Mapping[str, Any] = "yolov5s.yaml",
        ch: int = 3,
        nc: int | None = None,
        anchors: float | list[list[float]] | None = None,
        *,
        weights: Mapping[str, Tensor] | None = None,
        source: str = "the model's YAML",
    ) -> None:
        super().__init__()
        if not isinstance(cfg, Mapping):
            path = find_yaml(cfg, "models")
            cfg, source = read_yaml(path), str(path)
        replaced = {key: value for key, value in {"nc": nc, "anchors": anchors}.items() if value}
        architecture = Architecture.from_values({"ch": ch, **cfg, **replaced}, source)
        if architecture.ch != ch:
            raise UserError(f"{source}: ch is {architecture.ch}, but the images have {ch} channels")
        plan = make_plan(architecture, source)

        self.yaml = architecture.as_dict()
        self.names = [str(index) for index in range(architecture.nc)]
        self.hyp: Any = None  # set by the trainer, read by the loss
        self.sources = [*(layer.sources for layer in plan.layers), plan.levels]
        self.last_readers = {
            source: index
            for index, sources in enumerate(self.sources)
            for source in (sources if isinstance(sources, list) else [sources])
        }

        channels, strides = zip(*(plan.layers[level].output for level in plan.levels), strict=True)
        head = partial(Detect, architecture.nc, architecture.anchors, channels, strides)
        builders: list[Callable[[], nn.Module]] = [*(layer.build for layer in plan.layers), head]
        with model_activation(architecture.activation):
            with torch.device("meta"):  # shapes without memory
                self.model = nn.Sequential(*(build() for build in builders))
            if (count := sum(parameter.numel() for parameter in self.parameters())) > MAX_PARAMETERS:
                raise UserError(f"{source}: the model has {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
            if weights is None:
                self.model = nn.Sequential(*(build() for build in builders))
                self.head.add_priors()
            else:
                self._adopt(weights, builders, source)
        self._check_wiring(plan, ch)

    @property
    def head(self) -> Detect:
        head = self.model[-1]
        assert isinstance(head, Detect)
        return head

    @property
    def stride(self) -> Tensor:
        return self.head.stride

    def forward(self, x: Tensor, lazy: bool = False) -> Any:
        """From (batch, 3, height, width) RGB in [0, 1], with sides that are multiples of the largest stride.

        In training, a list of (batch, anchors, height, width, 5 + nc) logits. In evaluation, the decoded
        (batch, boxes, 5 + nc) and that list. With `lazy`, in either mode, a list of `LazyLevel`.
        """
        outputs = {IMAGE: x}
        *layers, head = self.model
        for index, layer in enumerate(layers):
            outputs[index] = layer(self._inputs(index, outputs))
        return head(self._inputs(len(layers), outputs), lazy)

    def fuse(self) -> Self:
        """Fold batch norms into their convolutions, in place. The model is then for inference only."""
        for block in [module for module in self.modules() if isinstance(module, Conv)]:
            block.fuse()
        return self

    def _inputs(self, index: int, outputs: dict[int, Tensor]) -> Tensor | list[Tensor]:
        """What layer `index` reads. Outputs that no later layer reads are let go."""
        sources = self.sources[index]
        inputs = [outputs[source] for source in sources] if isinstance(sources, list) else outputs[sources]
        for source in [source for source in outputs if self.last_readers.get(source, index) <= index]:
            del outputs[source]
        return inputs

    def _adopt(self, weights: Mapping[str, Tensor], builders: Sequence[Callable[[], nn.Module]], source: str) -> None:
        """Give the layers, which have shapes only, copies of `weights`."""
        expected = self.state_dict()
        for key in [*expected, *weights]:
            wanted, found = (tuple(group[key].shape) if key in group else "none" for group in (expected, weights))
            if wanted != found:
                raise UserError(f"{source}: its weights do not fit its layers. {key} should be {wanted}, not {found}")
        with torch.random.fork_rng(devices=[]):
            for index, build in enumerate(builders):
                if _has_unsaved_tensors(self.model[index]):
                    self.model[index] = build()
        copies = {
            key: weights[key].detach().to("cpu", blank.dtype, copy=True, memory_format=torch.contiguous_format)
            for key, blank in expected.items()
        }
        self.load_state_dict(copies, assign=True)
        self.head.anchors_are_placeholders = False

    @torch.no_grad()
    def _check_wiring(self, plan: Plan, ch: int) -> None:
        """Run an image of two of the coarsest cells a side, so that a row that cannot work is named now."""
        side = 2 * int(max(layer.output.stride for layer in plan.layers))
        outputs = {IMAGE: torch.zeros(1, ch, side, side)}
        self.eval()
        for index, layer in enumerate(plan.layers):
            with blamed_on(layer.label):
                outputs[index] = self.model[index](self._inputs(index, outputs))
                _, channels, *size = outputs[index].shape
                cells, slack = int(side / layer.output.stride), 0 if index in plan.levels else MAX_PADDING
                if channels != layer.output.channels or not all(0 <= length - cells <= slack for length in size):
                    raise ValueError(
                        f"a {side} px image gives {channels} channels of {size[0]}x{size[1]} cells, "
                        f"where its arguments imply {layer.output.channels} of {cells}x{cells}"
                    )
        self.train()


def _has_unsaved_tensors(layer: nn.Module) -> bool:
    """Whether `layer` holds a tensor that is not in its state dict, so that only its constructor can make it."""
    attributes = (value for module in layer.modules() for value in vars(module).values())
    unsaved_buffers = dict(layer.named_buffers()).keys() - layer.state_dict().keys()
    return bool(unsaved_buffers) or Tensor in map(type, attributes)
