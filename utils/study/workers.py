"""A study's runs on several devices: one process for each, which is handed the next run whenever it is free."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from utils.errors import UserError
from utils.metrics import BASES
from utils.study.folder import Run
from utils.study.runner import Runner
from utils.study.tracker import Tracker

_UNSENDABLE_LOSS = (
    "The loss '{}' cannot be sent to the devices' processes. Define its function at the top level of a module or "
    "script, not in a notebook, a function or a lambda; or give one --device"
)


def run_on_devices(
    runner: Runner, runs: Sequence[Run], devices: Sequence[torch.device], losses: set[str], tracker: Tracker
) -> None:
    """`losses` are the bases that the runs name; a new process knows only the built-in ones."""
    packed_losses = {name: _pack_loss(name) for name in losses}
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    workers: dict[Connection, BaseProcess] = {}
    try:
        for device in devices:
            ours, theirs = context.Pipe()
            arguments = theirs, device, torch.get_num_threads()
            process = context.Process(target=_serve, args=arguments, name=str(device))
            process.start()
            theirs.close()  # so that the worker's death ends the pipe
            workers[ours] = process
        for connection in workers:
            _send(connection, (runner, packed_losses))
        _dispatch(workers, deque(runs), tracker)
    except BaseException:
        for worker in workers.values():
            worker.terminate()
        raise
    finally:
        for connection, worker in workers.items():
            worker.join()
            connection.close()


def _dispatch(workers: dict[Connection, BaseProcess], waiting: deque[Run], tracker: Tracker) -> None:
    busy: dict[Connection, Run] = {}

    def hand_out(connection: Connection) -> None:
        if waiting:
            busy[connection] = waiting.popleft()
        _send(connection, busy.get(connection))

    for connection in workers:
        hand_out(connection)
    while busy:
        for connection in filter(wait(list(busy)).__contains__, workers):
            message = _receive(connection, workers[connection])
            if isinstance(message, Exception):
                raise message
            if isinstance(message, int):
                tracker.on_epoch(busy[connection], message)
            else:
                run = busy.pop(connection)
                tracker.on_finish(run, run.read_scores())
                hand_out(connection)


def _send(connection: Connection, message: object) -> None:
    with suppress(ConnectionError):  # the worker has ended, and `_receive` says why
        connection.send(message)


def _receive(connection: Connection, worker: BaseProcess) -> int | Exception | None:
    """A count of finished epochs, a refusal, or None for a finished run."""
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        worker.join()
        return UserError(
            f"The process on device {worker.name} ended with status {worker.exitcode}. The same command continues the "
            "study. A script that uses several devices must call run() under `if __name__ == '__main__':`"
        )


def _serve(connection: Connection, device: torch.device, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends its workers
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)  # results on a CPU depend on it
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        runner, packed_losses = connection.recv()
        for name, packed in packed_losses.items():
            _unpack_loss(name, packed)
        while run := connection.recv():
            runner.finish(run, device, connection.send)
            connection.send(None)
    except (UserError, OSError) as error:
        connection.send(error)


def _end_with_parent() -> None:
    """A killed study's lock is free, so an orphan would write into a run that a new process has taken up."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _pack_loss(name: str) -> bytes:
    """A function is pickled as its module and name."""
    try:
        return pickle.dumps(BASES[name])
    except (pickle.PicklingError, AttributeError):
        raise UserError(_UNSENDABLE_LOSS.format(name)) from None


def _unpack_loss(name: str, packed: bytes) -> None:
    try:
        BASES[name] = pickle.loads(packed)
    except (ImportError, AttributeError):
        raise UserError(_UNSENDABLE_LOSS.format(name)) from None
