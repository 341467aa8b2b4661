"""Activations, from their spelling in a model YAML. The text is looked up, never evaluated."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from models.architecture import DEFAULT_ACTIVATION


class AconC(nn.Module):
    """ACON-C (arXiv 2009.04759): a smooth maximum of two learned slopes, for each channel. It starts as SiLU."""

    def __init__(self, c1: int) -> None:
        super().__init__()
        self.p1, self.p2, self.beta = (nn.Parameter(torch.full([c1], value)) for value in (1.0, 0.0, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return _acon(x, self.p1, self.p2, self.beta.view(-1, 1, 1))


class MetaAconC(nn.Module):
    """ACON-C whose beta is computed from the image's channel means. It starts as SiLU."""

    def __init__(self, c1: int, r: int = 16) -> None:
        super().__init__()
        self.p1, self.p2 = nn.Parameter(torch.ones(c1)), nn.Parameter(torch.zeros(c1))
        self.fc1 = nn.Conv2d(c1, max(c1 // r, r), 1)
        self.fc2 = zeroed(nn.Conv2d(self.fc1.out_channels, c1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return _acon(x, self.p1, self.p2, gate(self.fc2(self.fc1(x.mean((2, 3), keepdim=True)))))


def _acon(x: Tensor, p1: Tensor, p2: Tensor, beta: Tensor) -> Tensor:
    p1, p2, beta = p1.view(-1, 1, 1).type_as(x), p2.view(-1, 1, 1).type_as(x), beta.type_as(x)
    gap = (p1 - p2) * x
    return gap * (beta * gap).sigmoid() + p2 * x


def gate(logits: Tensor) -> Tensor:
    """A sigmoid, doubled so that it is 1 at zero. After a `zeroed` layer it leaves pretrained features unchanged."""
    return 2 * logits.sigmoid()


def zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


# Each is called with the channel count. Only those whose gradient needs no copy of the input work in place.
ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "nn.SiLU": lambda _: nn.SiLU(),
    "nn.ReLU": lambda _: nn.ReLU(inplace=True),
    "nn.ReLU6": lambda _: nn.ReLU6(),
    "nn.LeakyReLU": lambda _: nn.LeakyReLU(inplace=True),
    "nn.PReLU": lambda _: nn.PReLU(),
    "nn.ELU": lambda _: nn.ELU(),
    "nn.GELU": lambda _: nn.GELU(),
    "nn.Hardswish": lambda _: nn.Hardswish(),
    "nn.Mish": lambda _: nn.Mish(),
    "nn.Sigmoid": lambda _: nn.Sigmoid(),
    "nn.Identity": lambda _: nn.Identity(),
    "AconC": AconC,
    "MetaAconC": MetaAconC,
}

_SPELLING = re.compile(r"(?P<name>[\w.]+)(\(\))?|(?P<leaky>nn\.LeakyReLU)\((?P<slope>\d*\.?\d+)\)")
_model_activation = ContextVar("model_activation", default=DEFAULT_ACTIVATION)


def make_activation(choice: bool | str | nn.Module | None, channels: int) -> nn.Module:
    """For True, the activation of the model being built. Text names one, as in `nn.LeakyReLU(0.1)`."""
    if isinstance(choice, nn.Module):
        return choice
    if not choice:
        return nn.Identity()
    spelling = _model_activation.get() if choice is True else choice
    spelled = _SPELLING.fullmatch(spelling)
    if spelled and spelled["leaky"]:
        return nn.LeakyReLU(float(spelled["slope"]), inplace=True)
    if not spelled or spelled["name"] not in ACTIVATIONS:
        valid = ", ".join(f"{name}()" for name in ACTIVATIONS)
        raise ValueError(f"unknown activation {spelling!r:.80}. Valid: {valid}, nn.LeakyReLU(SLOPE)")
    return ACTIVATIONS[spelled["name"]](channels)


@contextmanager
def model_activation(spelling: str) -> Iterator[None]:
    """Every Conv that is built inside takes this activation, unless it names its own."""
    token = _model_activation.set(spelling)
    try:
        yield
    finally:
        _model_activation.reset(token)
