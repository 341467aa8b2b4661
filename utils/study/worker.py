"""A run in another process, on this machine or in a cluster, and what that process must be sent for it."""

import pickle
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch

from models.catalog import REGISTERED
from utils.assign import ASSIGNERS
from utils.errors import UserError
from utils.files import user_path
from utils.metrics import BASES
from utils.plugins import describe_fault, load_plugins
from utils.study.folder import ArmFolder, StudyRun
from utils.study.runner import Runner

_TABLES: dict[str, dict[str, Any]] = {"loss": BASES, "assigner": ASSIGNERS, "block": REGISTERED}


def pack(runner: Runner, arms: Sequence[ArmFolder], plugins: Sequence[str]) -> bytes:
    """The `setup` of `finish_run`. It also names the losses, assigners and blocks that a script has registered."""
    names = [key for arm in arms for key in (("loss", arm.hyp.base), ("assigner", arm.hyp.assigner))]
    entries: dict[tuple[str, str], bytes | None] = dict.fromkeys(names + [("block", name) for name in REGISTERED])
    for kind, name in entries:
        with suppress(pickle.PicklingError, AttributeError):  # such as a lambda, which a plugin may still bring
            entries[kind, name] = pickle.dumps(_TABLES[kind][name])
    files = [user_path(file).absolute() for file in plugins]
    return pickle.dumps((runner, files, entries, uuid.uuid4()))  # a worker must not reuse an earlier study's images


def finish_run(setup: bytes, run: StudyRun, device: torch.device, on_epoch: Callable[[], None] | None = None) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        _unpack(setup).finish(run, device, on_epoch)
    except Exception as error:
        if fault := describe_fault(error):  # the traceback's frames do not leave this process
            raise UserError(fault) from None
        raise


@lru_cache(maxsize=1)
def _unpack(setup: bytes) -> Runner:
    runner, plugins, entries, _ = pickle.loads(setup)
    load_plugins(plugins)
    for (kind, name), pickled in entries.items():
        if pickled:
            with suppress(ImportError, AttributeError):
                _TABLES[kind][name] = pickle.loads(pickled)
        if kind != "block" and name not in _TABLES[kind]:  # a block may be unused, and a model names one that it lacks
            raise UserError(
                f"The {kind} '{name}' cannot be sent to other processes. Register it in a --plugin file, "
                "or make one run at a time on one device"
            )
    return runner
