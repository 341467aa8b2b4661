"""Taking the architecture, names and weights from a checkpoint that YOLOv5 wrote, from v3 to v7."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from models.activations import ACTIVATIONS
from models.catalog import EXTRA_BLOCKS
from models.settings import ATTRIBUTES
from utils.checkpoints.folded import norm_that_adds
from utils.checkpoints.format import Checkpoint, checked
from utils.checkpoints.unpickling import Inert
from utils.errors import UserError

MAX_MODULES = 20_000  # yolov5x6 has about 750
MAX_KEY_LENGTH = 500
MAX_WRAPPERS = 8

# Classes that compute the same as another in evaluation.
_SAME_AS = {"SyncBatchNorm": "BatchNorm2d", "MemoryEfficientMish": "Mish", "_LinearWithBias": "Linear"}


def from_yolov5(saved: dict[str, Any], source: str) -> Checkpoint:
    """The EMA where the run was unfinished, or else the model. Its optimizer and its scaled hyp are not read."""
    outer = saved["ema"] if isinstance(saved.get("ema"), Inert) else saved.get("model")
    model = _find_detector(outer)
    if outer is None or model is None:
        raise UserError(f"{source} {_what_it_holds(outer or saved)}")
    modules = dict(_modules(model, source))
    weights = {
        prefix + name: tensor
        for prefix, module in modules.items()
        for name, tensor in (_table(module, "_parameters") | _table(module, "_buffers")).items()
        if tensor is not None and name != "anchor_grid"  # a cache of the anchors, in some releases
    }
    names = outer.state.get("names", model.state.get("names"))
    if isinstance(names, dict):  # v7's, by class number
        names = [names.get(index, index) for index in range(len(names))]

    _unfold_norms(modules, weights)
    architecture = model.state["yaml"] | {
        "module_settings": {
            prefix.removeprefix("model.").removesuffix("."): settings
            for prefix, module in modules.items()
            if prefix.startswith("model.") and (settings := _settings(module))
        },
        "registered_blocks": sorted({_class_name(module) for module in modules.values()} & EXTRA_BLOCKS.keys()),
    }
    checkpoint = Checkpoint(architecture, names, weights, source=source)
    if isinstance(ours := saved.get("preprocessing"), dict) and "pixel_scale" in ours:  # export.py's
        checkpoint.options = {key: ours.get(key) for key in ("imgsz", "tile")}
        checkpoint.pixel_scale = ours["pixel_scale"]
    checkpoint = checked(checkpoint)
    checkpoint.architecture |= _usual_activation(modules)
    return checkpoint


def _find_detector(module: Any) -> Inert | None:
    """The innermost model with a YAML. Wrappers such as DataParallel and AutoShape have it as their only child."""
    found = None
    for _ in range(MAX_WRAPPERS):
        if not isinstance(module, Inert):
            break
        if isinstance(module.state.get("yaml"), dict):
            found = module
        children = list(_table(module, "_modules").values())
        module = children[0] if len(children) == 1 else None
    return found


def _what_it_holds(content: Any) -> str:
    """Why a file without a detector cannot be used, and the next step."""
    if isinstance(content, Inert) and _class_name(content) == "ClassificationModel":
        return "is a classification model, which finds no boxes. Start from a detector, such as yolov5s.pt"
    if isinstance(content, dict) and content and all(isinstance(value, Tensor) for value in content.values()):
        return "holds only a state dict, without the model's layers and class names. Use the run's best.pt or last.pt"
    return "holds no detection model of YOLOv5 or of yolov5-iou"


def _table(module: Inert, name: str) -> dict[str, Any]:
    table = module.state.get(name)
    return {key: value for key, value in table.items() if isinstance(key, str)} if isinstance(table, dict) else {}


def _modules(model: Inert, source: str) -> Iterator[tuple[str, Inert]]:
    """Every module with the prefix of its state-dict keys."""
    found = [("", model)]
    for prefix, module in found:  # grows as it is walked
        if len(found) > MAX_MODULES or len(prefix) > MAX_KEY_LENGTH:
            raise UserError(f"{source} has more than {MAX_MODULES:,} modules, or nests them without end")
        yield prefix, module
        children = _table(module, "_modules").items()
        found += [(f"{prefix}{name}.", child) for name, child in children if isinstance(child, Inert)]


def _class_name(module: Inert) -> str:
    name = module.origin.rpartition(".")[2]
    return _SAME_AS.get(name, name)


def _settings(module: Inert) -> dict[str, Any]:
    """What models/settings.py compares. A module that holds others is known by those, so its class is left out."""
    values = {name: module.state[name] for name in ATTRIBUTES if name in module.state}
    plain = {name: value for name, value in values.items() if not isinstance(value, Inert | Tensor)}
    return plain if _table(module, "_modules") else {"type": _class_name(module), **plain}


def _unfold_norms(modules: dict[str, Inert], weights: dict[str, Any]) -> None:
    """`fuse()` leaves a Conv with a bias and without a norm. Give it a norm again, in both dicts."""
    for prefix, module in list(modules.items()):
        bias = weights.get(f"{prefix}conv.bias")
        is_folded = _class_name(module) in ("Conv", "DWConv") and f"{prefix}bn.weight" not in weights
        if is_folded and isinstance(bias, Tensor) and bias.ndim == 1 and bias.is_contiguous():
            del weights[f"{prefix}conv.bias"]
            modules.pop(f"{prefix}bn.", None)
            weights |= {f"{prefix}bn.{key}": tensor for key, tensor in norm_that_adds(bias).items()}


def _usual_activation(modules: dict[str, Inert]) -> dict[str, str]:
    """The YAML's `activation` that most Convs have, so that few modules need settings of their own."""
    used: Counter[str] = Counter()
    for prefix, module in modules.items():
        name, slope = f"nn.{_class_name(module)}", module.state.get("negative_slope")
        if prefix.endswith(".act.") and name in ACTIVATIONS and name != "nn.Identity":
            used[f"{name}({slope if isinstance(slope, float) and slope > 0.001 else ''})"] += 1
    return {"activation": used.most_common(1)[0][0]} if used else {}
