"""Fast paths that skip a module's `forward` must first know that nothing watches it."""

from torch import nn

_KINDS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}") for kind in _KINDS)
