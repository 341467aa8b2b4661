"""Taking the architecture, names and weights from a checkpoint that YOLOv5 v6 or v7 wrote."""

from collections.abc import Iterator
from typing import Any

from utils.checkpoints.format import Checkpoint, checked
from utils.checkpoints.unpickling import Inert
from utils.errors import UserError

MAX_MODULES = 20_000  # yolov5x6 has about 750
MAX_KEY_LENGTH = 500


def from_yolov5(saved: dict[str, Any], source: str) -> Checkpoint:
    """The EMA where the run was unfinished, or else the model. Its optimizer and its scaled hyp are left behind."""
    model = saved["ema"] if isinstance(saved.get("ema"), Inert) else saved.get("model")
    if not isinstance(model, Inert) or not isinstance(model.state.get("yaml"), dict):
        raise UserError(f"{source} holds no detection model of YOLOv5 or of yolov5-iou")
    modules = dict(_modules(model, source))
    weights = {
        prefix + name: tensor
        for prefix, module in modules.items()
        for name, tensor in (_table(module, "_parameters") | _table(module, "_buffers")).items()
        if tensor is not None and name != "anchor_grid"  # a cache of the anchors, in some releases
    }
    names = model.state.get("names")
    if isinstance(names, dict):  # v7's, by class number
        names = [names.get(index, index) for index in range(len(names))]
    checkpoint = checked(Checkpoint(dict(model.state["yaml"]), names, weights, source=source))  # type: ignore[arg-type]
    _note_activation(checkpoint, modules)
    return checkpoint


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


def _note_activation(checkpoint: Checkpoint, modules: dict[str, Inert]) -> None:
    """People swap SiLU for another activation by editing YOLOv5's source. Only the pickled modules tell of that."""
    used = {_spelling(module) for prefix, module in modules.items() if prefix.endswith(".act.")} - {"nn.Identity()"}
    if len(used) == 1:
        checkpoint.architecture["activation"] = used.pop()
    for spelling in sorted(used - {"nn.SiLU()"}):
        if spelling not in str(checkpoint.architecture):
            raise UserError(
                f"{checkpoint.source} uses {spelling:.60} in some layers, which its model YAML does not say"
            )


def _spelling(activation: Inert) -> str:
    slope = activation.state.get("negative_slope")
    return f"nn.{activation.origin.rpartition('.')[2]}({slope if isinstance(slope, float) else ''})"
