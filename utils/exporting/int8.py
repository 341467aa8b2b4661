"""ONNX and OpenVINO in int8, with the ranges that the activations take on training images.

ONNX Runtime's quantizer wraps convolutions in QuantizeLinear and DequantizeLinear nodes, which both runtimes turn
into integer kernels. So the two formats hold the same numbers.
"""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from utils.boxes import Letterbox
from utils.console import progress
from utils.datasets.split import Split
from utils.exporting.writers import INPUT, save_openvino, to_onnx
from utils.inference.backends import import_onnxruntime
from utils.inference.runtime import Network, network_input
from utils.options.export import ExportOptions

CALIBRATION_IMAGES = 128


def write_int8(network: Network, images: Tensor, path: Path, options: ExportOptions, train: Split) -> None:
    """Replace the float export at `path`. The first layer and the head stay in float: they lose most in 8 bits."""
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    graph = to_onnx(network, images, options, half=False)
    in_float = tuple(f"/network/model.{layer}/" for layer in (0, len(network.model.model) - 1))
    inputs = ({INPUT: batch} for batch in _calibration_batches(train, images.shape))
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        prepared, quantized = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        onnx.save(graph, prepared)
        quant_pre_process(prepared, prepared, skip_optimization=True, skip_symbolic_shape=True)
        quantize_static(
            prepared,
            quantized,
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=["Conv"],
            nodes_to_exclude=[node.name for node in graph.graph.node if node.name.startswith(in_float)],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )
        if path.is_dir():
            save_openvino(onnx.load(quantized), path, half=False)
        else:
            quantized.replace(path)


def _calibration_batches(split: Split, shape: torch.Size) -> Iterator[np.ndarray]:
    """Images from all over the split, as inputs of this (batch, 3, height, width) shape."""
    count, (batch_size, _, height, width) = min(CALIBRATION_IMAGES, len(split)), shape
    chosen = np.linspace(0, len(split) - 1, count).round().astype(int)
    batches = np.resize(chosen, (math.ceil(count / batch_size), batch_size))  # the last is filled up from the first
    for indices in progress(batches.tolist(), "Calibrating", unit="batch"):
        letterboxes = [Letterbox.fixed(split.size(index), (height, width)) for index in indices]
        canvases = [box.apply(split.read(index, box.resized)) for index, box in zip(indices, letterboxes, strict=True)]
        yield network_input(np.stack(canvases), torch.device("cpu"), torch.float32).contiguous().numpy()
