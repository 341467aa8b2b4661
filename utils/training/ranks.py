"""The processes that torchrun starts for one run. A lone process is a group of one."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from utils.console import silence
from utils.devices import select_devices
from utils.errors import UserError

Value = TypeVar("Value")

# One machine may scan or decode for hours longer than another. A rank that fails ends the others without this.
TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world: int = 1

    @property
    def is_first(self) -> bool:
        """The first rank prints, and writes the run folder."""
        return self.rank == 0

    def broadcast(self, decision: Callable[[], Value]) -> Value:
        """What the first rank's call returns, on every rank."""
        result: list[Any] = [decision() if self.is_first else None]
        if self.world > 1:
            distributed.broadcast_object_list(result)
        return result[0]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.world > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, 0)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, on the CPU."""
        if self.world > 1:
            tensor = tensor.to(self.device, copy=True)
            distributed.all_reduce(tensor)
        return tensor.cpu()


def ranks_here() -> int:
    """How many processes of the run share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def start_ranks(device_names: str, command: list[str]) -> None:
    """Run `command` for each device through torchrun, without its tracebacks. Each rank tells of its own end."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    processes = f"--nproc-per-node={len(select_devices(device_names))}"
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    logging.disable(logging.ERROR)
    try:
        with _needing_libuv():
            torchrun.run(torchrun.parse_args([processes, *on_loopback, "--no-python", *command]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise UserError(f"The process of rank {rank} ended with status {failure.exitcode}") from None
    except SignalException:
        raise KeyboardInterrupt from None
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _needing_libuv() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "libuv" not in f"{error} {error.__cause__}":
            raise
        raise UserError(
            "This build of torch lacks libuv, as some for Windows do, so it cannot start a process for each device. "
            "Train on one device, or under WSL"
        ) from None


@contextmanager
def join_ranks(device_names: str) -> Iterator[Ranks]:
    devices = select_devices(device_names)
    world = int(os.environ.get("WORLD_SIZE", 1))
    if world == 1:
        if len(devices) > 1:
            raise UserError(f"Several devices need a process each: torchrun --nproc-per-node {len(devices)} SCRIPT")
        # Pinning memory and autocast use the current GPU, which would otherwise be the first.
        with torch.cuda.device(devices[0]) if devices[0].type == "cuda" else nullcontext():
            yield Ranks(devices[0])
        return

    local_rank = int(os.environ["LOCAL_RANK"])
    if devices[0].type == "cpu":
        device = devices[0]
    else:
        if not device_names:
            devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        if local_rank >= len(devices):
            raise UserError(f"torchrun started more processes on this machine than its {len(devices)} GPUs")
        device = devices[local_rank]
        torch.cuda.set_device(device)
    if starts_group := not distributed.is_initialized():  # a user's script may have its own
        backend = "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
        with _needing_libuv():
            distributed.init_process_group(backend, timeout=TIMEOUT)
    ranks = Ranks(device, distributed.get_rank(), world)
    with silence(not ranks.is_first):
        yield ranks
    if starts_group:  # and not after a failure, when it could wait for the others for ever
        distributed.destroy_process_group()
