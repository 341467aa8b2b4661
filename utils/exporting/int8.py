"""ONNX and OpenVINO in int8, with the ranges that the activations take on training images.

ONNX Runtime's quantizer puts QuantizeLinear and DequantizeLinear nodes around operators. Both runtimes turn those into
integer kernels.
"""

import copy
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from models.common import Conv
from utils.boxes import Letterbox
from utils.console import progress
from utils.datasets.split import Split
from utils.exporting.writers import INPUT, save_openvino, to_onnx
from utils.inference.backends import import_onnxruntime
from utils.inference.runtime import LoadedModel, network_input
from utils.loading.tiles import tile_split
from utils.options.export import ExportOptions

if TYPE_CHECKING:
    from onnx import GraphProto

CALIBRATION_IMAGES = 128
SILU_FLOOR = -8.0  # below this, SiLU is within 0.003 of zero
BETWEEN_CONVOLUTIONS = ["Clip", "Sigmoid", "Mul", "Add", "Concat", "MaxPool", "Resize"]


def write_int8(network: LoadedModel, images: Tensor, path: Path, options: ExportOptions, train: Split) -> None:
    """Replace the float export at `path`.

    The head stays in float, since its outputs are the boxes. So does the first layer: on x86 CPUs without VNNI, sums of
    its bright pixels overflow 16 bits.
    """
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    # OpenVINO computes the activation in float, inside the kernel. ONNX Runtime's kernel must end in 8 bits, so there
    # it is fastest to stay in 8 bits until the next convolution.
    is_openvino = path.is_dir()
    graph = to_onnx(network if is_openvino else _with_silu_floor(network), images, options, half=False)
    in_int8 = tuple(f"/network/model.{layer}/" for layer in range(1, len(network.model.model) - 1))
    samples = tile_split(train, tile) if (tile := network.preprocessing.tile) else train
    inputs = ({INPUT: batch} for batch in _calibration_batches(samples, images.shape))
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        prepared, quantized = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        onnx.save(graph, prepared)
        quant_pre_process(prepared, prepared, skip_optimization=True, skip_symbolic_shape=True)
        quantize_static(
            prepared,
            quantized,
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=["Conv", *([] if is_openvino else BETWEEN_CONVOLUTIONS)],
            nodes_to_exclude=[node.name for node in graph.graph.node if not node.name.startswith(in_int8)],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["Conv"] if is_openvino else []},
        )
        graph = onnx.load(quantized)
    if is_openvino:
        save_openvino(graph, path, half=False)
    else:
        _drop_unused_constants(graph.graph)
        path.write_bytes(graph.SerializeToString())


def _with_silu_floor(network: LoadedModel) -> LoadedModel:
    """Spend none of the 256 steps on values that SiLU erases. The quantizer turns each clip into its range."""
    model = copy.deepcopy(network.model)
    for block in list(model.model[1:].modules()):
        if isinstance(block, Conv) and isinstance(block.act, nn.SiLU):
            block.act = nn.Sequential(nn.Hardtanh(SILU_FLOOR, torch.finfo().max), block.act)
    return network._replace(model=model)


def _drop_unused_constants(graph: "GraphProto") -> None:
    """The clips leave their limits behind, and ONNX Runtime would print a warning for each."""
    used = {name for node in graph.node for name in node.input}
    for node in [node for node in graph.node if node.op_type == "Constant" and node.output[0] not in used]:
        graph.node.remove(node)


def _calibration_batches(split: Split, shape: torch.Size) -> Iterator[np.ndarray]:
    """Images from all over the split, as inputs of this (batch, 3, height, width) shape."""
    count, (batch_size, _, height, width) = min(CALIBRATION_IMAGES, len(split)), shape
    chosen = np.linspace(0, len(split) - 1, count).round().astype(int)
    batches = np.resize(chosen, (math.ceil(count / batch_size), batch_size))  # the last is filled up from the first
    for indices in progress(batches.tolist(), "Calibrating", unit="batch"):
        letterboxes = [Letterbox.fixed(split.size(index), (height, width)) for index in indices]
        canvases = [box.apply(split.read(index, box.resized)) for index, box in zip(indices, letterboxes, strict=True)]
        yield network_input(np.stack(canvases), torch.device("cpu"), torch.float32).contiguous().numpy()
