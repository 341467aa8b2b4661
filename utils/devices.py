"""Reading `--device`."""

import torch

from utils.errors import UserError


def select_devices(names: str) -> list[torch.device]:
    """The devices in a list such as `cpu`, `0`, `cuda:1`, `0,1` or `mps`. Empty means the first GPU, or the CPU."""
    if not names.strip():
        return [torch.device("cuda:0" if torch.cuda.is_available() else "cpu")]
    return [_device(name.strip()) for name in names.lower().split(",")]


def select_device(names: str) -> torch.device:
    """The first of `names`, for work that runs on one device."""
    return select_devices(names)[0]


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last is faster, but on MPS some releases of torch give it wrong batch-norm gradients."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
        return torch.device(name)
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    index = "0" if name == "cuda" else name.removeprefix("cuda:")
    if index not in gpus:
        raise UserError(f"There is no device '{name}'. This machine has: {', '.join(['cpu', *gpus])}")
    return torch.device("cuda", int(index))
