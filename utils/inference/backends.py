"""Opening an exported file with the library that runs it."""

import ast
import json
import os
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from utils.boxes import box_scale
from utils.downloads import check_expansion
from utils.errors import UserError, require_extra
from utils.yaml_file import read_yaml

METADATA_KEYS = ("names", "stride", "imgsz", "pixel_scale", "tile", "nms_conf")
TORCHSCRIPT_METADATA = "config.txt"
OPENVINO_METADATA = "model_info"
NCNN_METADATA = "metadata.yaml"
TFLITE_METADATA = "metadata.txt"

_OPENVINO_TELEMETRY = "openvino_telemetry"
_TRACE_PLUMBING = {"Constant", "GetAttr", "ListConstruct", "ListUnpack", "TupleConstruct", "TupleUnpack", "NumToTensor"}
_FILE_OPERATORS = {"save", "from_file"}


class Backend(NamedTuple):
    run: Callable[[Tensor], Tensor]  # from float32 images to the first output
    shape: list[int | None]  # of the input; None where any length will do
    metadata: Mapping[str, Any]


def import_onnxruntime() -> ModuleType:
    require_extra("onnx", "onnx", "onnxruntime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # its documented switch, which it reads as it starts
    import onnxruntime

    return onnxruntime


def import_openvino() -> ModuleType:
    """The import itself reports home, unless OpenVINO finds its telemetry package missing and takes a stub for it."""
    require_extra("openvino", "openvino")
    modules: dict[str, Any] = sys.modules
    modules.setdefault(_OPENVINO_TELEMETRY, None)  # None makes its import fail
    try:
        import openvino
    finally:
        if modules[_OPENVINO_TELEMETRY] is None:
            del modules[_OPENVINO_TELEMETRY]
    return openvino


@cache
def openvino_core() -> Any:
    """One for the process. Each swaps in a signal stack, and after two have ended out of turn, Ctrl-C would crash."""
    return import_openvino().Core()


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hide torch's notices that TorchScript is deprecated, and its guesses at bad traces: we check each export."""
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning, torch.jit.TracerWarning):
            warnings.simplefilter("ignore", category)
        warnings.filterwarnings("ignore", "Constant folding")  # of Focus's slices, which are not constants
        yield


def open_onnx(path: Path, device: torch.device) -> Backend:
    onnxruntime = import_onnxruntime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # between runs, others need the cores
    settings.log_severity_level = 4  # errors are raised, and need not be printed too
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        use_tf32 = int(torch.backends.cudnn.allow_tf32)  # ONNX Runtime follows torch's switch
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index, "use_tf32": use_tf32}))
    session = onnxruntime.InferenceSession(str(path), settings, providers)
    source, output = session.get_inputs()[0], session.get_outputs()[0]
    dtype = torch.float16 if source.type == "tensor(float16)" else torch.float32

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run([output.name], {source.name: _array(images.to(dtype))})[0])

    shape = [length if isinstance(length, int) else None for length in source.shape]
    return Backend(run, shape, _literals(session.get_modelmeta().custom_metadata_map))


def open_onnx_with_opencv(path: Path, device: torch.device) -> Backend:
    require_extra("onnx", "onnx")
    import onnx  # OpenCV does not read the metadata

    model = onnx.load(path, load_external_data=False)
    source = model.graph.input[0].type.tensor_type
    shape = [length.dim_value or None for length in source.shape.dim]
    metadata = _literals({entry.key: entry.value for entry in model.metadata_props})
    if None in shape or "nms_conf" in metadata or source.elem_type != onnx.TensorProto.FLOAT:
        raise UserError(f"--dnn runs ONNX files that were exported without --dynamic, --half and --nms, unlike {path}")
    network = cv2.dnn.readNetFromONNX(np.fromfile(path, np.uint8))

    def run(images: Tensor) -> Tensor:
        network.setInput(_array(images))
        return torch.tensor(network.forward(model.graph.output[0].name))

    return Backend(run, shape, metadata)


def open_openvino(path: Path, device: torch.device) -> Backend:
    graphs = sorted(path.glob("*.xml")) if path.is_dir() else [path]
    if len(graphs) != 1:
        raise UserError(f"{path} should hold one .xml file, and holds {len(graphs)}")
    core = openvino_core()
    model = core.read_model(graphs[0])
    # Left to itself it computes in bfloat16 on some CPUs, which moves boxes by pixels.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(model, "CPU", settings)
    shape = [length.get_length() if length.is_static else None for length in model.input(0).get_partial_shape()]
    metadata = {
        key: model.get_rt_info([OPENVINO_METADATA, key]).astype(str)
        for key in METADATA_KEYS
        if model.has_rt_info([OPENVINO_METADATA, key])
    }
    return Backend(lambda images: torch.from_numpy(compiled(_array(images))[0]), shape, _literals(metadata))


def open_ncnn(folder: Path, device: torch.device) -> Backend:
    require_extra("ncnn", "ncnn")
    import ncnn

    metadata, network = read_yaml(folder / NCNN_METADATA), ncnn.Net()
    network.opt.num_threads = torch.get_num_threads()
    # Left to itself it computes in 16 bits on some CPUs, which moves boxes by pixels.
    for setting in "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage":
        setattr(network.opt, f"use_{setting}", False)
    if network.load_param(str(folder / "model.ncnn.param")) or network.load_model(str(folder / "model.ncnn.bin")):
        raise ValueError("NCNN cannot load it")

    def run(images: Tensor) -> Tensor:
        image = _array(images[0])  # a Mat only borrows it
        with network.create_extractor() as extractor:
            extractor.input(network.input_names()[0], ncnn.Mat(image).clone())
            status, output = extractor.extract(network.output_names()[0])
            if status:
                raise ValueError(f"NCNN ended with status {status}")
            return torch.from_numpy(np.array(output))[None]

    return Backend(run, [1, 3, *map(int, metadata["imgsz"])], metadata)


def open_tflite(path: Path, device: torch.device) -> Backend:
    """As in YOLOv5's files, the input has its channels last, and boxes are shares of its width and height."""
    require_extra("tflite-runtime", "ai_edge_litert")
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=torch.get_num_threads())
    interpreter.allocate_tensors()
    source, output = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    batch, height, width, channels = source["shape"].tolist()
    metadata = {}
    if zipfile.is_zipfile(path):  # the format allows a zip of files at its end
        with zipfile.ZipFile(path) as archive:
            record = archive.infolist()[0]
            check_expansion(path, record.file_size, path.stat().st_size)
            metadata = ast.literal_eval(archive.read(record).decode())

    def run(images: Tensor) -> Tensor:
        interpreter.set_tensor(source["index"], _array(images.permute(0, 2, 3, 1)))
        interpreter.invoke()
        predictions = interpreter.get_tensor(output["index"])
        predictions[..., :4] *= box_scale((height, width))
        return torch.from_numpy(predictions)

    return Backend(run, [batch, channels, height, width], metadata)


def open_torchscript(path: Path, device: torch.device) -> Backend:
    """TorchScript is a programming language. Only a trace is run: a straight line of tensor operations."""
    refusal = f"{path} is refused: it holds more than a traced network"
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
        check_expansion(path, sum(record.file_size for record in records), path.stat().st_size)
        sources = (archive.read(record) for record in records if record.filename.lower().endswith(".py"))
        if any(b"__setstate__" in source for source in sources):  # it would run while loading
            raise UserError(refusal)
    extra_files = {TORCHSCRIPT_METADATA: ""}
    with quiet_tracing(), path.open("rb") as file:
        network = torch.jit.load(file, map_location=device, _extra_files=extra_files)
    for node in network.inlined_graph.nodes():
        family, _, operator = node.kind().partition("::")
        if not (
            operator in _TRACE_PLUMBING if family == "prim" else family == "aten" and operator not in _FILE_OPERATORS
        ):
            raise UserError(f"{refusal} ({node.kind()})")
    metadata = json.loads(extra_files[TORCHSCRIPT_METADATA])
    metadata["imgsz"] = metadata["shape"][2:]
    shape = [None, 3, None, None] if metadata.get("dynamic") else metadata["shape"]
    dtype = next(network.parameters()).dtype

    def run(images: Tensor) -> Tensor:
        with torch.no_grad(), torch.jit.optimized_execution(False):  # it would profile and recompile for each size
            return network(images.to(device, dtype))[0]

    return Backend(run, shape, metadata)


def _array(images: Tensor) -> np.ndarray:
    return images.cpu().contiguous().numpy()


def _literals(metadata: Mapping[str, str]) -> dict[str, Any]:
    """ONNX and OpenVINO store text. As in YOLOv5's later releases, it spells Python literals; none is evaluated."""
    return {key: ast.literal_eval(metadata[key]) for key in METADATA_KEYS if key in metadata}
