"""From an architecture's rows to each layer's arguments, channels and stride, by arithmetic alone."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from torch import nn

from models.architecture import MAX_BLOCKS, Architecture, Row
from models.catalog import BLOCKS, Block
from utils.errors import UserError, did_you_mean

MAX_CHANNELS = 16_384  # yolov5-p7 reaches 2,048
STRIDES = [2**power for power in range(9)]  # so a multiple of the largest is a multiple of all
MAX_VALUES_PER_PIXEL = 2_048  # in all layers' outputs, for each pixel of the image; yolov3 has 132

IMAGE = -1  # where the first layer takes its input from


class Features(NamedTuple):
    channels: int
    stride: float  # image pixels to a cell


@dataclass(frozen=True)
class Layer:
    label: str  # names the file and the row, for errors
    sources: int | list[int]  # earlier layers, counted from the first
    block: Block
    calls: list[tuple[Any, ...]]  # the constructor's arguments, for each repeat in series
    output: Features

    def build(self) -> nn.Module:
        with blamed_on(self.label):
            modules = [self.block.build(*arguments) for arguments in self.calls]
        return modules[0] if len(modules) == 1 else nn.Sequential(*modules)


@dataclass(frozen=True)
class Plan:
    layers: list[Layer]  # all but the head
    levels: list[int]  # the layers that the head reads


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    """What a block or torch says of a row's values becomes a one-line error that names the row."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError, AssertionError, ArithmeticError, AttributeError, IndexError) as error:
        raise UserError(f"{label}: {str(error).partition(chr(10))[0]}") from None


def make_plan(architecture: Architecture, source: str) -> Plan:
    *rows, head = architecture.rows
    layers: list[Layer] = []
    outputs = {IMAGE: Features(architecture.ch, 1)}
    blocks, values = 0, 0.0
    for index, row in enumerate(rows):
        label = f"{source}: layer {index} ({row.block:.40})"
        with blamed_on(label):
            repeats = max(round(row.repeats * architecture.depth_multiple), 1) if row.repeats > 1 else 1
            if (blocks := blocks + repeats) > MAX_BLOCKS:
                raise ValueError(f"a model may have at most {MAX_BLOCKS:,} blocks, repeats included")
            sources = _absolute(row.sources, index)
            inputs = [outputs[source] for source in sources]
            block, calls, output = _plan_row(architecture, row, repeats, inputs)
            if (values := values + output.channels / output.stride**2) > MAX_VALUES_PER_PIXEL:
                raise ValueError(f"the layers may put out at most {MAX_VALUES_PER_PIXEL:,} values for an image pixel")
        outputs[index] = output
        layers.append(Layer(label, sources if isinstance(row.sources, list) else sources[0], block, calls, output))

    with blamed_on(f"{source}: layer {len(rows)} ({head.block:.40})"):
        if not rows or head[1:] != (1, "Detect", ["nc", "anchors"]):
            raise ValueError("the last row must be [[LAYERS], 1, Detect, [nc, anchors]], after other layers")
        levels = _absolute(head.sources, len(rows))
        if isinstance(architecture.anchors, list) and len(architecture.anchors) != len(levels):
            raise ValueError(f"it reads {len(levels)} layers, but anchors has {len(architecture.anchors)} levels")
    return Plan(layers, levels)


def _absolute(sources: int | list[int], index: int) -> list[int]:
    """Negative sources count back from this layer."""
    given = sources if isinstance(sources, list) else [sources]
    for source in given:
        if not -max(index, 1) <= source < index:
            raise ValueError(f"'from' is {source}, which is no earlier layer")
    return [source if source >= 0 else index + source for source in given]


def _plan_row(
    architecture: Architecture, row: Row, repeats: int, inputs: list[Features]
) -> tuple[Block, list[tuple[Any, ...]], Features]:
    if row.block == "Detect":
        raise ValueError("Detect belongs in the last row only")
    if row.block not in BLOCKS:
        raise ValueError(f"unknown module.{did_you_mean(row.block, BLOCKS) or ' Valid: ' + ', '.join(BLOCKS)}")
    block = BLOCKS[row.block]
    words = {"None": None, "nc": architecture.nc, "anchors": architecture.anchors}
    arguments = [words.get(value, value) if isinstance(value, str) else value for value in row.arguments]
    c_out = _scaled_width(architecture, arguments) if "out" in block.takes else None

    calls = []
    for _ in range(1 if "repeats" in block.takes else repeats):
        channels = [features.channels for features in inputs]
        c_in = channels if isinstance(row.sources, list) else channels[0]
        by_kind: dict[str, list[Any]] = {
            "in, out": [c_in, c_out, *arguments[1:]],
            "in, out, repeats": [c_in, c_out, repeats, *arguments[1:]],
            "in": [c_in, *arguments],
            "nothing": arguments,
        }
        call = _bind(block.build, by_kind[block.takes])
        calls.append(call.args)
        call.apply_defaults()
        output = Features(
            c_out or block.channels(channels, call.arguments), inputs[0].stride * block.stride(call.arguments)
        )
        if not 1 <= output.channels <= MAX_CHANNELS:
            raise ValueError(f"it has {output.channels:,} channels; a layer may have 1 to {MAX_CHANNELS:,}")
        if output.stride not in STRIDES:
            raise ValueError(f"its stride would be {output.stride:g}; a stride is a power of two up to {STRIDES[-1]}")
        inputs = [output]
    return block, calls, output


def _scaled_width(architecture: Architecture, arguments: list[Any]) -> int:
    if not arguments or type(arguments[0]) not in (int, float) or arguments[0] <= 0:
        raise ValueError("its first argument is the number of output channels")
    if arguments[0] == architecture.anchor_count * (architecture.nc + 5):  # taken for an output layer
        return int(arguments[0])
    step = architecture.channel_multiple
    return math.ceil(arguments[0] * architecture.width_multiple / step) * step


def _bind(build: Callable[..., nn.Module], given: list[Any]) -> inspect.BoundArguments:
    """`given` by parameter name, each value checked against its annotation where there is one."""
    signature = _signature(build)
    call = signature.bind(*given)
    for name, value in call.arguments.items():
        annotation = signature.parameters[name].annotation
        if annotation is not inspect.Parameter.empty:
            try:
                call.arguments[name] = _checker(annotation).validate_python(value)
            except ValidationError as error:
                raise ValueError(f"{name}: {error.errors()[0]['msg']}, not {value!r:.80}") from None
    return call


@cache
def _signature(build: Callable[..., nn.Module]) -> inspect.Signature:
    return inspect.signature(build, eval_str=True)


@cache
def _checker(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config={"arbitrary_types_allowed": True})
