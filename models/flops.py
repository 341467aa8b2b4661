"""Counting a model's floating-point operations: two for each multiply-add of a convolution or a matrix product.

torch's FlopCounterMode imports the compiler and runs the whole model, which takes seconds. Here the operations are
read from tensors' shapes, so built-in blocks can run on an empty batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from models.architecture import IMAGE
from models.catalog import find_block
from models.layers import output_shapes
from models.yolo import Model


def count_flops(model: Model, side: int) -> list[int]:
    """Each layer's operations for one square image. The model is left as it was."""
    shapes, counts = {IMAGE: torch.Size([model.yaml["ch"], side, side])}, []
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        for index, (row, layer, sources) in enumerate(zip(model.rows, model.model, model.sources, strict=True)):
            block = find_block(row.block, model.yaml["registered_blocks"])
            inputs = [shapes[source] for source in sources] if isinstance(sources, list) else shapes[sources]
            with torch.no_grad(), torch.device(model.stride.device), _MultiplyAddCounter() as counter:
                shapes[index] = output_shapes(model.head.predict if layer is model.head else layer, inputs, block)
            counts.append(2 * counter.count)
    finally:
        for module, training in modes.items():
            module.training = training
    return counts


def _size(shape: Sequence[int]) -> int:
    """The count of values for one image, also where the batch is empty."""
    return math.prod(max(length, 1) for length in shape)


def _weighted_sum(output: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return _size(output.shape) * _size(weight.shape[1:])


def _transposed_convolution(output: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return _size(input.shape) * _size(weight.shape[1:])


def _matrix_product(output: Tensor, input: Tensor, *_: Any, **__: Any) -> int:
    return _size(output.shape) * input.shape[-1]


def _attention(output: Tensor, query: Tensor, key: Tensor, *_: Any, **__: Any) -> int:
    return (_size(query.shape) + _size(output.shape)) * key.shape[-2]


def _multi_head_attention(output: Any, query: Tensor, key: Tensor, *_: Any, **__: Any) -> int:
    """Four projections and two products. The tensors are (tokens, batch, channels)."""
    return 2 * (_size(query.shape) + _size(key.shape)) * query.shape[-1] + 2 * _size(query.shape) * len(key)


_MULTIPLY_ADDS: dict[Any, Callable[..., int]] = {
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d, functional.linear], _weighted_sum),
    **dict.fromkeys([torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm], _matrix_product),
    functional.conv_transpose2d: _transposed_convolution,
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head_attention,
}


class _MultiplyAddCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        if formula := _MULTIPLY_ADDS.get(function):
            self.count += formula(output, *args, **kwargs or {})
        return output
