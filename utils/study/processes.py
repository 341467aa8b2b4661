"""Runs side by side on this machine, each in a process that takes the next run whenever it is free."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import NamedTuple

import cv2
import torch
from tqdm import tqdm

from utils.command import tune_process
from utils.console import warn
from utils.errors import OutOfMemory, UserError
from utils.study.executor import TICK_SECONDS
from utils.study.folder import StudyRun
from utils.study.worker import finish_run

_RESOURCE_ERRORS = OutOfMemory, MemoryError, RuntimeError  # cuDNN, cuBLAS and loaders report full memory as the last


class _Worker(NamedTuple):
    device: torch.device
    pool: ProcessPoolExecutor  # of one process, so that its death breaks no other run


class _Job(NamedTuple):
    run: StudyRun
    worker: _Worker
    is_alone: bool  # on its device


class LocalProcesses:
    """The memory that a run needs is only an estimate. So a device on which a run fails goes on with one job fewer."""

    def __init__(self, setup: bytes, jobs: Counter[torch.device], threads: int) -> None:
        self._setup, self._limits, self._threads = setup, jobs.copy(), threads
        self._context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._watched, self._held = self._context.Pipe(duplex=False)
        self._idle: list[_Worker] = []
        self._jobs: dict[Future[None], _Job] = {}

    def has_room(self) -> bool:
        return bool(self._room())

    def submit(self, run: StudyRun) -> None:
        ((device, _),) = self._room().most_common(1)
        if worker := next((worker for worker in self._idle if worker.device == device), None):
            self._idle.remove(worker)
        else:
            worker = _Worker(device, ProcessPoolExecutor(1, self._context, _start, (self._watched, self._threads)))
        try:
            future = worker.pool.submit(finish_run, self._setup, run, device)
        except BrokenProcessPool:  # it died while it was idle
            return self.submit(run)
        self._jobs[future] = _Job(run, worker, self._limits[device] == 1)

    def wait(self, tick: Callable[[], None]) -> list[StudyRun]:
        while not (done := wait(self._jobs, TICK_SECONDS, FIRST_COMPLETED).done):
            tick()
        return [self._end(future) for future in done]

    def close(self) -> None:
        self._held.close()
        for worker in *self._idle, *(job.worker for job in self._jobs.values()):
            worker.pool.shutdown()
        self._watched.close()

    def _room(self) -> Counter[torch.device]:
        return self._limits - Counter(job.worker.device for job in self._jobs.values())

    def _end(self, future: Future[None]) -> StudyRun:
        run, worker, is_alone = self._jobs.pop(future)
        if not (error := future.exception()):
            self._idle.append(worker)
            return run
        worker.pool.shutdown()  # which frees its memory
        has_died = isinstance(error, BrokenProcessPool)
        if has_died and is_alone:
            raise UserError(
                "The process of a run ended early, perhaps for lack of memory. The same command continues the study. "
                "A script that starts several processes must call run() under `if __name__ == '__main__':`"
            )
        if is_alone or not isinstance(error, _RESOURCE_ERRORS):
            raise error
        limit = self._limits[worker.device] = max(self._limits[worker.device] - 1, 1)
        cause = "its process ended early" if has_died else (str(error) or type(error).__name__).splitlines()[0]
        warn(f"{run} failed, and goes on from its last epoch, with {limit} at a time on {worker.device}: {cause}")
        return run


def _start(watched: Connection, threads: int) -> None:
    """A worker ends when the study closes the pipe or is killed. An orphan would write into a run that has gone on."""

    def end_with_study() -> None:
        multiprocessing.connection.wait([watched])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the study's own process too
    threading.Thread(target=end_with_study, daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which such an end would leave behind
    tune_process()
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
