"""From an architecture's rows to modules. Each is run once, which measures its channels and stride."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from models.activations import model_activation
from models.architecture import IMAGE, MAX_BLOCKS, Architecture, Row, label
from models.catalog import ATTENTION_BLOCKS, Block, find_block
from models.heads import Head
from models.settings import Settings, apply_settings
from utils.errors import UserError

MAX_PARAMETERS = 1_000_000_000  # yolov5-p7 has 144 million
MAX_VALUES_PER_PIXEL = 2_048  # in all layers' outputs, for each pixel of the image; yolov3 has 132
MIN_CHANNEL_ARGUMENT = 64  # the narrowest row of the stock models
PROBE_SIDE = 512  # pixels: two cells at the largest stride that we allow

Shapes = Any  # a feature map's (channels, height, width), or a list or dict of such shapes


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    """A built-in block's weights are not initialised. Load them, or call `build`."""
    build: Callable[[], nn.Module]
    block: Block
    output: Shapes
    settings: Settings  # those of the architecture's that changed this layer

    @property
    def channels(self) -> Any:
        return _each(lambda shape: shape[0], self.output)

    @property
    def stride(self) -> int:
        """Image pixels to a cell. A few cells of padding do not change it."""
        return 2 ** round(math.log2(PROBE_SIDE / self.output[-1]))


@torch.no_grad()
def build_layers(architecture: Architecture, source: str) -> list[Layer]:
    """A layer for each row, the head's included. A model past a limit is refused before its memory is used."""
    layers: list[Layer] = []
    outputs = {IMAGE: torch.Size([architecture.ch, PROBE_SIDE, PROBE_SIDE])}
    budget, blocks = _MemoryBudget(), 0
    for index, row in enumerate(rows := architecture.rows):
        with _errors_name(label(source, index, row)):
            block = find_block(row.block, architecture.registered_blocks)
            if (block.takes == "head") != (index == len(rows) - 1) or len(rows) == 1:
                raise ValueError("the last row, and no other, must be a head: [[LAYERS], 1, Detect, [nc, anchors]]")
            repeats = max(round(row.repeats * architecture.depth_multiple), 1) if row.repeats > 1 else 1
            if (blocks := blocks + repeats) > MAX_BLOCKS:
                raise ValueError(f"a model may have at most {MAX_BLOCKS:,} blocks, repeats included")
        with _errors_name(label(source, index, row), show_code=not block.builtin):
            inputs = [outputs[earlier] for earlier in row.inputs(index)]
            if block.takes == "head":
                layer = _build_head(architecture, row, block, inputs, budget)
            else:
                shapes = inputs if isinstance(row.sources, list) else inputs[0]
                layer = _build_layer(architecture, index, block, repeats, shapes, budget)
        outputs[index] = layer.output
        layers.append(layer)
    return layers


def _build_layer(
    architecture: Architecture, index: int, block: Block, repeats: int, inputs: Shapes, budget: "_MemoryBudget"
) -> Layer:
    arguments = _arguments(architecture, architecture.rows[index])
    if block in ATTENTION_BLOCKS.values():
        arguments = _without_channel_count(arguments)
    if block.inferred and block.takes == "in" and _starts_with_channel_count(arguments):
        raise UserError(
            f"{arguments[0]} looks like a channel count, but the class already gets its input's channels. "
            "Remove the number. If it is the class's second argument, call register_block with takes='in'"
        )
    if "out" in block.takes:
        arguments[:1] = [_scaled_width(architecture, arguments), *([repeats] if "repeats" in block.takes else [])]

    builders, modules, output = [], [], inputs
    for _ in range(1 if "repeats" in block.takes else repeats):  # each repeat takes the channels of the one before
        c1 = [] if block.takes == "nothing" else [_each(lambda shape: shape[0], output)]
        builders.append(_builder(architecture, block, [*c1, *arguments]))
        modules.append(budget.build(builders[-1], skip_initialization=block.builtin))
        output = output_shapes(modules[-1].eval(), output, block)
        _each(budget.add_output, output)

    module = _in_series(modules)
    if settings := apply_settings(module, index, architecture.module_settings):
        output = output_shapes(module, inputs, block)
        _each(budget.add_output, output)

    def build() -> nn.Module:
        fresh = _in_series([builder() for builder in builders])
        apply_settings(fresh, index, settings)
        return fresh

    return Layer(module, build, block, output, settings)


def _build_head(
    architecture: Architecture, row: Row, block: Block, inputs: list[Shapes], budget: "_MemoryBudget"
) -> Layer:
    if row.repeats != 1 or row.arguments[:2] != ["nc", "anchors"]:
        raise UserError(f"the last row must be [[LAYERS], 1, {row.block}, [nc, anchors]]")
    if isinstance(architecture.anchors, list) and len(architecture.anchors) != len(inputs):
        raise UserError(f"it reads {len(inputs)} of the layers, but anchors has {len(architecture.anchors)} levels")
    for _, height, width in inputs:
        if height != width or width < 2 or PROBE_SIDE % width:
            raise UserError(
                f"an input has {height}x{width} cells for a {PROBE_SIDE} px image, but its stride must be a power "
                f"of two up to {PROBE_SIDE // 2}. Check the kernels and paddings before it"
            )
    nc, anchors, *others = _arguments(architecture, row)
    builder = _builder(architecture, block, [nc, anchors, [shape[0] for shape in inputs], *others])

    def build() -> Head:
        head = builder()
        head.set_strides([PROBE_SIDE // shape[-1] for shape in inputs], anchors)
        return head

    head = budget.build(build, skip_initialization=block.builtin).eval()
    if apply_settings(head, len(architecture.rows) - 1, architecture.module_settings):
        raise UserError("the checkpoint's head differs from this one. Register its class in a file for --plugin")
    output_shapes(lambda features: [level.objectness for level in head.levels(features)], inputs, block)
    return Layer(head, build, block, [], {})


def output_shapes(module: Callable[[Any], Any], inputs: Shapes, block: Block) -> Shapes:
    """Runs `module` on zeros. A built-in block gets an empty batch, which costs nothing."""
    output = module(_each(lambda shape: torch.zeros(0 if block.builtin else 1, *shape), inputs))
    return _each(lambda features: features.shape[1:], output)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of a tensor or a shape, or of each one in a list or a dict."""
    if isinstance(value, Tensor | torch.Size):
        return function(value)
    if isinstance(value, dict):
        return {key: _each(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each(function, item) for item in value]
    raise UserError(f"its forward returns {value!r:.40}, but must return a tensor, or a list or dict of tensors")


def _in_series(modules: list[nn.Module]) -> nn.Module:
    return modules[0] if len(modules) == 1 else nn.Sequential(*modules)


def _arguments(architecture: Architecture, row: Row) -> list[Any]:
    words = {"None": None, "nc": architecture.nc, "anchors": architecture.anchors}
    return [words.get(value, value) if isinstance(value, str) else value for value in row.arguments]


def _starts_with_channel_count(arguments: list[Any]) -> bool:
    return bool(arguments) and type(arguments[0]) is int and arguments[0] >= MIN_CHANNEL_ARGUMENT


def _without_channel_count(arguments: list[Any]) -> list[Any]:
    """Other projects write `SE, [1024]`. What they put after that number differs, so we do not guess."""
    if not _starts_with_channel_count(arguments):
        return arguments
    if len(arguments) > 1:
        raise UserError(
            f"{arguments[0]} looks like a channel count, but this block keeps the channels of its input. "
            "Write [] for the defaults, or the arguments that docs/models.md lists"
        )
    return []


def _scaled_width(architecture: Architecture, arguments: list[Any]) -> int:
    if not arguments or type(arguments[0]) not in (int, float) or arguments[0] <= 0:
        raise UserError("its first argument must be the number of output channels")
    if arguments[0] == architecture.anchor_count * (architecture.nc + 5):  # YOLOv5 takes this for an output layer
        return int(arguments[0])
    step = architecture.channel_multiple
    return math.ceil(arguments[0] * architecture.width_multiple / step) * step


def _builder(architecture: Architecture, block: Block, arguments: list[Any]) -> Callable[[], Any]:
    """The constructor with its arguments. Those of a built-in block are checked against its annotations."""
    if block.builtin:
        signature = _signature(block.build)
        call = signature.bind(*arguments)
        for name, value in call.arguments.items():
            try:
                call.arguments[name] = _validator(signature.parameters[name].annotation).validate_python(value)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise UserError(f"argument {name}: {problem}, not {value!r:.80}") from None
        arguments = list(call.args)
    return model_activation(architecture.activation)(partial(block.build, *arguments))


_signature = cache(inspect.signature)


@cache
def _validator(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config={"arbitrary_types_allowed": True})


class _MemoryBudget(TorchFunctionMode):
    """Counts the layers' outputs, and their parameters before torch allocates them."""

    parameters = outputs = 0

    def add_output(self, shape: torch.Size) -> None:
        self.outputs += math.prod(shape)
        if self.outputs > MAX_VALUES_PER_PIXEL * PROBE_SIDE**2:
            raise UserError(f"the layers may output at most {MAX_VALUES_PER_PIXEL:,} values for an image pixel")

    def build(self, builder: Callable[[], Any], *, skip_initialization: bool) -> Any:
        self.skipped = (nn.init.kaiming_uniform_, nn.init.uniform_) if skip_initialization else ()
        with self:
            return builder()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self.skipped:
            return kwargs["tensor"]
        if function is torch.empty:
            self.parameters += function(*args, **kwargs | {"device": "meta"}).numel()
            if self.parameters > MAX_PARAMETERS:
                raise UserError(f"a model may have at most {MAX_PARAMETERS:,} parameters")
        return function(*args, **kwargs)


@contextmanager
def _errors_name(row: str, *, show_code: bool = False) -> Iterator[None]:
    """An error becomes one line that names the row. With `show_code`, the user's lines that led to it follow."""
    try:
        yield
    except Exception as error:
        message = f"{row}: {str(error).partition(chr(10))[0]}"
        if not show_code or isinstance(error, UserError):
            raise UserError(message) from None
        hidden = __file__, contextmanager.__code__.co_filename, torch.__file__.removesuffix("__init__.py")
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(hidden)]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise UserError(f"{row} failed:\n{''.join(lines).rstrip()}") from error
