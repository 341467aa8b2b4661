"""TorchScript, ONNX and OpenVINO. Names and layout are YOLOv5 v6.1's: `images` in, `output` out."""

import copy
import io
import json
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from models.yolo import Model
from utils.inference.backends import (
    OPENVINO_METADATA,
    TORCHSCRIPT_METADATA,
    import_openvino,
    openvino_core,
    quiet_tracing,
)
from utils.inference.runtime import LoadedModel
from utils.options.export import DEFAULT_OPSET, INT8_OPSET, ExportOptions

if TYPE_CHECKING:
    from onnx import ModelProto

INPUT, OUTPUT = "images", "output"


class _Deployed(nn.Module):
    """A copy of a model that gives its decoded boxes only."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = copy.deepcopy(model).fuse().to(dtype).requires_grad_(False)
        self.network.head.anchors = model.head.anchors  # boxes are decoded in float32
        for padding in (module for module in self.modules() if isinstance(module, nn.ZeroPad2d)):
            padding.value = -0.0  # ONNX Runtime before 1.32 folds +0.0 into a MaxPool, which then ignores the zeros
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.network(images)[0].to(images.dtype),)  # v6.1's callers take item 0


def write_torchscript(network: LoadedModel, images: Tensor, path: Path, options: ExportOptions) -> None:
    dtype = torch.float16 if options.half else torch.float32
    metadata = {"shape": images.shape, "names": network.model.names, "dynamic": options.dynamic} | _facts(network)
    with quiet_tracing():
        traced = torch.jit.trace(_Deployed(network.model, dtype), images.to(dtype), check_trace=False)
        content = io.BytesIO(traced.save_to_buffer({TORCHSCRIPT_METADATA: json.dumps(metadata)}))
    with zipfile.ZipFile(content) as whole, zipfile.ZipFile(path, "w") as archive:
        for record in whole.infolist():
            if not record.filename.endswith(".debug_pkl"):  # call stacks, which name the user's folders
                archive.writestr(record.filename, whole.read(record), record.compress_type)


def write_onnx(network: LoadedModel, images: Tensor, path: Path, options: ExportOptions) -> None:
    path.write_bytes(to_onnx(network, images, options, half=options.half).SerializeToString())


def write_openvino(network: LoadedModel, images: Tensor, folder: Path, options: ExportOptions) -> None:
    save_openvino(to_onnx(network, images, options, half=False), folder, half=options.half)


def save_openvino(graph: "ModelProto", folder: Path, *, half: bool) -> None:
    converted = openvino_core().read_model(graph.SerializeToString())
    for entry in graph.metadata_props:
        converted.set_rt_info(entry.value, [OPENVINO_METADATA, entry.key])
    folder.mkdir(exist_ok=True)
    import_openvino().save_model(converted, folder / f"{folder.name.rsplit('_', 2)[0]}.xml", compress_to_fp16=half)


def to_onnx(network: LoadedModel, images: Tensor, options: ExportOptions, *, half: bool) -> "ModelProto":
    import onnx

    dtype = torch.float16 if half else torch.float32
    axes = {INPUT: {0: "batch", 2: "height", 3: "width"}, OUTPUT: {0: "batch", 1: "anchors"}}
    content = io.BytesIO()
    with quiet_tracing():  # the tracing exporter is the one that writes the old operator sets that devices want
        torch.onnx.export(
            _Deployed(network.model, dtype),
            (images.to(dtype),),
            content,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes=axes if options.dynamic else None,
            opset_version=options.opset or (INT8_OPSET if options.int8 else DEFAULT_OPSET),
            dynamo=False,
        )
    graph = onnx.load_from_string(content.getvalue())
    graph.graph.output[0].type.tensor_type.shape.dim[2].dim_value = network.model.head.no  # the trace loses it
    onnx.helper.set_model_props(graph, {key: repr(value) for key, value in metadata_of(network, images).items()})
    return graph


def metadata_of(network: LoadedModel, images: Tensor) -> dict[str, Any]:
    return {"names": dict(enumerate(network.model.names)), "imgsz": list(images.shape[2:])} | _facts(network)


def _facts(network: LoadedModel) -> dict[str, Any]:
    """What every format carries in the same form."""
    optional = {"pixel_scale": network.preprocessing.pixel_scale, "tile": network.preprocessing.tile}
    return {"stride": int(network.model.stride.max())} | {key: value for key, value in optional.items() if value}
