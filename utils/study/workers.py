"""A study's runs on several devices: one process for each, which takes the next run whenever it is free."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch

from models.catalog import REGISTERED
from utils.assign import ASSIGNERS
from utils.errors import UserError
from utils.metrics import BASES
from utils.plugins import describe_fault, load_plugins
from utils.study.folder import StudyRun
from utils.study.runner import Runner
from utils.study.tracker import Tracker

_TABLES: dict[str, dict[str, Any]] = {"loss": BASES, "assigner": ASSIGNERS, "block": REGISTERED}
_REFRESH_SECONDS = 0.2

# What a worker keeps between its runs.
_epochs: "SimpleQueue[tuple[StudyRun, int]]"
_runner: Runner
_device: torch.device


def run_on_devices(runner: Runner, runs: Sequence[StudyRun], devices: Sequence[torch.device], tracker: Tracker) -> None:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    epochs, waiting, entries = context.SimpleQueue(), deque(runs), _table_entries(runs)
    watched, held = context.Pipe(duplex=False)
    jobs: dict[Future[None], tuple[ProcessPoolExecutor, StudyRun | None]] = {}
    with ExitStack() as pools, held:
        for device in devices:
            pool = pools.enter_context(ProcessPoolExecutor(1, context, _start, (watched, epochs)))
            jobs[pool.submit(_set_up, runner, device, torch.get_num_threads(), entries)] = pool, None
        while jobs:
            done, _ = wait(jobs, _REFRESH_SECONDS, FIRST_COMPLETED)
            while not epochs.empty():
                tracker.on_epoch(*epochs.get())
            for job in done:
                pool, run = jobs.pop(job)
                if isinstance(job.exception(), BrokenProcessPool):
                    raise UserError(
                        "The process of a device ended early. The same command continues the study. "
                        "A script that uses several devices must call run() under `if __name__ == '__main__':`"
                    )
                job.result()
                if run:
                    tracker.on_finish(run, run.read_scores())
                if waiting:
                    run = waiting.popleft()
                    jobs[pool.submit(_finish, run)] = pool, run
        pools.close()  # an orderly end, before closing `held` forces one


def _table_entries(runs: Sequence[StudyRun]) -> dict[tuple[str, str], bytes | None]:
    """The blocks, losses and assigners that a script may have registered. None where pickle cannot name one."""
    names = [key for run in runs for key in (("loss", run.hyp.base), ("assigner", run.hyp.assigner))]
    entries: dict[tuple[str, str], bytes | None] = dict.fromkeys(names + [("block", name) for name in REGISTERED])
    for kind, name in entries:
        with suppress(pickle.PicklingError, AttributeError):
            entries[kind, name] = pickle.dumps(_TABLES[kind][name])
    return entries


def _start(watched: Connection, epochs: "SimpleQueue[tuple[StudyRun, int]]") -> None:
    """A worker ends when the study closes the pipe or is killed. An orphan would write into a run that has gone on."""
    global _epochs
    _epochs = epochs

    def end_with_study() -> None:
        multiprocessing.connection.wait([watched])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the study's own process too
    threading.Thread(target=end_with_study, daemon=True).start()


def _set_up(runner: Runner, device: torch.device, threads: int, entries: dict[tuple[str, str], bytes | None]) -> None:
    global _runner, _device
    _runner, _device = runner, device
    torch.set_num_threads(threads)  # results on a CPU depend on it
    if device.type == "cuda":
        torch.cuda.set_device(device)
    load_plugins(runner.options.plugin)
    for (kind, name), pickled in entries.items():
        if pickled:
            with suppress(ImportError, AttributeError):
                _TABLES[kind][name] = pickle.loads(pickled)
        if (
            kind != "block" and name not in _TABLES[kind]
        ):  # a block may be unused, and the model reports one that is not
            raise UserError(
                f"The {kind} '{name}' cannot be sent to the devices' processes. Register it in a --plugin file, "
                "or define its function at the top level of a module or script; or give one --device"
            )


def _finish(run: StudyRun) -> None:
    try:
        _runner.finish(run, _device, lambda finished: _epochs.put((run, finished)))
    except Exception as error:
        if fault := describe_fault(error):  # the traceback's frames do not leave this process
            raise UserError(fault) from None
        raise
