"""Single modules that differ from what their row builds.

People change an activation, an epsilon or a padding in YOLOv5's source, and the model YAML in their checkpoint does not
show it. The pickled modules do. Their settings are a table such as `{"2.act": {"type": "LeakyReLU", ...}}`.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from models.activations import ACTIVATIONS

Settings = dict[str, dict[str, Any]]  # by the module's path, which starts with its layer's number

# The attributes that change a module's output without changing its tensors.
ATTRIBUTES = (
    *("kernel_size", "stride", "padding", "padding_mode", "_reversed_padding_repeated_twice", "dilation", "ceil_mode"),
    *("size", "scale_factor", "mode", "align_corners", "gain", "add"),
    *("eps", "negative_slope", "alpha", "approximate", "min_val", "max_val"),
)
_NO_EFFECT = ("Identity", "Dropout", "Dropout2d")  # in evaluation


def apply_settings(layer: nn.Module, index: int, settings: Settings) -> Settings:
    """Make the modules of layer `index` agree with `settings`. Returns the entries that changed something."""
    changed, root = {}, nn.ModuleDict({str(index): layer})
    modules = dict(root.named_modules(remove_duplicate=False))
    for path, wanted in settings.items():
        if path.partition(".")[0] != str(index):
            continue
        module, kind = modules.get(path), wanted.get("type")
        if module is None and kind in (None, *_NO_EFFECT):
            continue
        if module is None or (kind and kind not in [base.__name__ for base in type(module).__mro__]):
            if not (f"nn.{kind}" in ACTIVATIONS and f"nn.{type(module).__name__}" in ACTIVATIONS):
                raise ValueError(
                    f"the checkpoint has a {kind!s:.40} at model.{path:.80}, which this block does not have. "
                    "Register the block's own class in a Python file, and pass that file as --plugin"
                )
            root.set_submodule(path, module := ACTIVATIONS[f"nn.{kind}"](0))
            changed[path] = wanted
        for name, value in _differences(module, wanted).items():
            setattr(module, name, value)
            changed[path] = wanted
    return changed


def _differences(module: nn.Module, wanted: Mapping[str, Any]) -> dict[str, Any]:
    def as_tuple(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    values = {name: as_tuple(wanted[name]) for name in ATTRIBUTES if name in wanted and name in vars(module)}
    return {name: value for name, value in values.items() if value != as_tuple(getattr(module, name))}
