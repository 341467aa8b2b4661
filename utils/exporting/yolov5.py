"""Writing a checkpoint that YOLOv5 itself opens, from v6.1 on.

YOLOv5 pickles whole modules. A pickle holds no code: it names each class, and lists the attributes of each object. So
we write records with the names of YOLOv5's classes, and the attributes that those classes read.
"""

import pickle
from datetime import datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from models import common, routing
from models.activations import make_activation
from models.architecture import DEFAULT_ACTIVATION
from models.catalog import YOLOV5_BLOCKS
from models.heads import Detect, OutputConv
from models.yolo import Model
from utils.console import say, warn
from utils.errors import UserError
from utils.inference.preprocessing import size_text
from utils.inference.runtime import LoadedModel
from utils.options.export import ExportOptions
from utils.options.inference import DEFAULT_IMGSZ

_TORCH_STATE = tuple(vars(nn.Module()))  # the attributes that every module has
_SAME_NAME = (
    *(common.Conv, common.DWConv, common.Focus, common.Bottleneck, common.BottleneckCSP, common.SPP, common.SPPF),
    *(common.C3, common.C3Ghost, common.C3TR, common.C3SPP, common.GhostConv, common.GhostBottleneck),
    *(routing.Concat, routing.Contract, routing.Expand),
)
_CLASSES: dict[type, str] = {
    **{kind: f"models.common.{kind.__name__}" for kind in _SAME_NAME},
    common.CrossConv: "models.common.Bottleneck",  # it computes the same, and did not move to another file after v6.1
    common.MixConv2d: "models.experimental.MixConv2d",
    common.PixelTransformer: "models.common.TransformerBlock",
    common.AttentionLayer: "models.common.TransformerLayer",
    OutputConv: "torch.nn.modules.conv.Conv2d",
    Detect: "models.yolo.Detect",
    Model: "models.yolo.Model",  # later releases keep this name for their DetectionModel
}
_LATER_KEYS = {"activation": DEFAULT_ACTIVATION, "channel_multiple": 8}  # of a model YAML, with v6.1's fixed values


class _Record:
    """Is pickled as an object of the class `origin`, which need not exist here."""

    origin: str


class _Pickler(pickle._Pickler):  # the faster pickle.Pickler insists on importing each class that it names
    def save_global(self, kind: Any, name: str | None = None) -> None:
        if isinstance(kind, type) and issubclass(kind, _Record):
            module, _, name = kind.origin.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save_global(kind, name)  # type: ignore[misc]


def refuse_other_parts(model: Model, name: str) -> None:
    """Name each block, head and activation of the weights `name` that YOLOv5 has no code for."""
    first_layers: dict[str, int] = {}
    for index, (row, layer) in enumerate(zip(model.rows, model.model, strict=True)):
        if row.block not in YOLOV5_BLOCKS or row.block in model.yaml["registered_blocks"]:
            found = [row.block]
        else:
            found = [type(module).__name__ for module in layer.modules() if not _origin(module)]
        for part in found:
            first_layers.setdefault(part, index)
    if parts := ", ".join(f"{part} (layer {index})" for part, index in first_layers.items()):
        raise UserError(f"{name} has parts that YOLOv5 lacks: {parts}. Export it as ONNX or TorchScript instead")


def write_yolov5(network: LoadedModel, images: Tensor, path: Path, options: ExportOptions) -> None:
    """As a finished run of YOLOv5 leaves it. `preprocessing` is ours, and YOLOv5 ignores it."""
    size, pixel_scale = (images.shape[2], images.shape[3]), network.preprocessing.pixel_scale
    saved = {
        "epoch": -1,
        "model": _model_record(network.model, torch.float16 if options.half else torch.float32),
        **dict.fromkeys(("best_fitness", "ema", "updates", "optimizer", "wandb_id", "opt")),
        "date": datetime.now().isoformat(),
        "preprocessing": {"imgsz": max(size), "pixel_scale": pixel_scale, "tile": network.preprocessing.tile},
    }
    with path.open("wb") as file:
        torch.save(saved, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))

    if max(size) != DEFAULT_IMGSZ:
        say(f"YOLOv5 runs every model at {DEFAULT_IMGSZ} pixels by default. Give it --imgsz {size_text(size)}")
    if tile := network.preprocessing.tile:
        warn(
            f"YOLOv5 does not know that this model was trained on tiles. Cut images into tiles of {tile} pixels for it"
        )
    if pixel_scale:
        warn(f"YOLOv5 does not know that {pixel_scale:g} is white for this model. Give it images of 8 bits")
    if later := [key for key, usual in _LATER_KEYS.items() if network.model.yaml[key] != usual]:
        warn(f"To train from this file, YOLOv5 must know '{later[0]}' in a model YAML. v6.1 can only run it")
    if changed := network.model.yaml["module_settings"]:
        warn(f"Training in YOLOv5 rebuilds the model from its YAML, and loses the changes to model.{min(changed)}")


def _model_record(model: Model, dtype: torch.dtype) -> _Record:
    record = _record(model, dtype)
    layers = vars(vars(record)["_modules"]["model"])["_modules"].values()
    kept = set()  # the layers whose output YOLOv5 must keep for a later one
    for index, (row, layer, module) in enumerate(zip(model.rows, layers, model.model, strict=True)):
        sources = row.sources if isinstance(row.sources, list) else [row.sources]
        kept |= {source % index for source in sources if source != -1}
        takes_list = isinstance(model.sources[index], list)
        size = sum(parameter.numel() for parameter in module.parameters())
        vars(layer).update(i=index, f=sources if takes_list else sources[0], type=layer.origin, np=size)
    vars(record).update(yaml=_yaml(model), save=sorted(kept), names=list(model.names), nc=model.head.nc)
    vars(record).update(stride=model.stride.clone(), inplace=True)
    return record


def _record(module: nn.Module, dtype: torch.dtype) -> _Record:
    """`module` and its children, sharing their tensors where the type is the same."""
    state = vars(module)
    if type(module) in _CLASSES and not isinstance(module, OutputConv):
        state = {key: state[key] for key in _TORCH_STATE}
    record = _record_class(_origin(module))()
    vars(record).update(state | _attributes(module))
    vars(record)["_modules"] = {name: _record(child, dtype) for name, child in state["_modules"].items()}
    for table in "_parameters", "_buffers":
        vars(record)[table] = {name: _stored(tensor, dtype) for name, tensor in vars(record)[table].items()}
    return record


def _attributes(module: nn.Module) -> dict[str, Any]:
    """What YOLOv5's class reads besides its children and tensors."""
    match module:
        case common.Bottleneck() | common.CrossConv():
            return {"add": module.add}
        case routing.Concat():
            return {"d": 1}
        case routing.Contract():
            return {"gain": module.gain}
        case common.PixelTransformer():
            return {"conv": None, "c2": module.linear.out_features}
        case nn.MultiheadAttention():
            return {"batch_first": False}  # YOLOv5 puts the pixels first
        case Detect():
            caches = {name: [torch.zeros(1)] * module.nl for name in ("grid", "anchor_grid")}  # filled on first use
            counts = {name: getattr(module, name) for name in ("nc", "no", "nl", "na")}
            buffers = {"_buffers": {"anchors": module.anchors}, "_non_persistent_buffers_set": set()}
            return caches | counts | buffers | {"stride": module.stride.clone(), "inplace": True}
    return {}


def _yaml(model: Model) -> dict[str, Any]:
    """What YOLOv5 builds a new model from, when it trains from the file."""
    values = {key: model.yaml[key] for key in ("nc", "ch", "depth_multiple", "width_multiple", "backbone", "head")}
    values["anchors"] = (model.head.anchors * model.stride.view(-1, 1, 1)).flatten(1).tolist()
    values |= {key: model.yaml[key] for key, usual in _LATER_KEYS.items() if model.yaml[key] != usual}
    if spelling := values.get("activation"):  # YOLOv5 runs this text as Python, so it must be an activation's call
        make_activation(spelling, 1)
        values["activation"] = spelling if spelling.endswith(")") else f"{spelling}()"
    return values


def _origin(module: nn.Module) -> str:
    """The full name of the class that YOLOv5 uses for `module`; empty if it has none."""
    kind = type(module)
    return _CLASSES.get(kind, f"{kind.__module__}.{kind.__name__}" if kind.__module__.startswith("torch.nn.") else "")


@cache
def _record_class(origin: str) -> type[_Record]:
    return type("Record", (_Record,), {"origin": origin})


def _stored(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    values = tensor.detach().to(dtype).contiguous()
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
