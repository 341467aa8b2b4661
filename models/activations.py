"""Activations, from their spelling in a model YAML. The text is looked up, never evaluated."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

DEFAULT_ACTIVATION = "nn.SiLU()"

ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__: kind for kind in (nn.SiLU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.Mish)
}

_SPELLING = re.compile(r"nn\.(?P<name>\w+)\((?P<slope>\d*\.?\d+)?\)")
_model_activation = ContextVar("model_activation", default=DEFAULT_ACTIVATION)


def make_activation(choice: bool | str | None) -> nn.Module:
    """The one that `choice` spells, as in `nn.LeakyReLU(0.1)`; for True, that of the model being built."""
    if not choice:
        return nn.Identity()
    spelled = _SPELLING.fullmatch(_model_activation.get() if choice is True else choice)
    if not spelled or spelled["name"] not in ACTIVATIONS:
        valid = ", ".join(f"nn.{name}()" for name in ACTIVATIONS)
        raise ValueError(f"unknown activation {choice!r:.80}. Valid: {valid}, nn.LeakyReLU(SLOPE)")
    kind = ACTIVATIONS[spelled["name"]]
    if kind is nn.LeakyReLU and spelled["slope"]:
        return nn.LeakyReLU(float(spelled["slope"]), inplace=True)
    return kind(inplace=kind in (nn.ReLU, nn.LeakyReLU))  # the others' gradients need the input, which would be copied


@contextmanager
def model_activation(spelling: str) -> Iterator[None]:
    """Every Conv built inside, however deeply nested, takes this activation unless it names its own."""
    token = _model_activation.set(spelling)
    try:
        yield
    finally:
        _model_activation.reset(token)
