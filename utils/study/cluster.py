"""`--cluster`: runs on the workers of a Dask scheduler, which gives the run of a lost worker to another."""

import multiprocessing
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from distributed import Client, Event, Future, KilledWorker, get_worker, wait

from utils.console import say
from utils.devices import select_device
from utils.errors import UserError
from utils.study.executor import TICK_SECONDS
from utils.study.folder import StudyRun
from utils.study.worker import finish_run
from utils.wording import counted

_STOP_SECONDS = 60  # how long a study waits for its runs to end their epochs
_START_WORKERS = "Start each worker with --nthreads 1 --no-nanny --memory-limit 0"


class Cluster:
    def __init__(self, setup: bytes, address: str, device: str) -> None:
        try:
            self._client = Client(address, set_as_default=False)
        except ValueError as error:
            raise UserError(f"--cluster takes an address such as tcp://scheduler:8786, not '{address}'") from error
        say(f"Runs go to {address}, which has {counted(len(self._client.nthreads()), 'worker')} now")
        # The result of a task can be made again when the worker that held it is lost. Scattered data cannot.
        self._setup = self._client.submit(bytes, setup)
        self._device, self._stop = device, Event(uuid.uuid4().hex, self._client)
        self._jobs: dict[Future, StudyRun] = {}

    def has_room(self) -> bool:
        return len(self._jobs) < max(len(self._client.nthreads()), 1)

    def submit(self, run: StudyRun) -> None:
        self._jobs[self._client.submit(_finish, self._setup, run, self._device, self._stop.name, pure=False)] = run

    def wait(self, tick: Callable[[], None]) -> list[StudyRun]:
        """Also returns, with no run, when a worker has joined."""
        workers = len(self._client.nthreads())
        while not (done := [job for job in self._jobs if job.done()]) and len(self._client.nthreads()) <= workers:
            tick()
            time.sleep(TICK_SECONDS)
        for job in done:
            if job.cancelled():
                raise UserError("The connection to the scheduler was lost. The same command continues the study")
            if isinstance(job.exception(), KilledWorker):
                raise UserError(f"Several workers died on {self._jobs[job]}, perhaps for lack of memory")
            job.result()
        return [self._jobs.pop(job) for job in done]

    def close(self) -> None:
        """Dask cannot interrupt a task, so each run is asked to stop after its epoch."""
        with self._client, self._client.as_current(), suppress(OSError):  # a timeout, or the scheduler is gone
            if running := [job for job in self._jobs if not job.done()]:
                self._stop.set()
                wait(running, _STOP_SECONDS)


class _StoppedError(Exception):
    pass


def _finish(setup: bytes, run: StudyRun, device_names: str, stop_name: str) -> None:
    def stop_if_asked() -> None:
        if Event(stop_name).is_set():
            raise _StoppedError

    device = select_device(device_names)
    if get_worker().state.nthreads > 1:
        raise UserError(f"Runs in one process would draw each other's random numbers. {_START_WORKERS}")
    if device.type == "cuda" and multiprocessing.current_process().daemon:
        raise UserError(f"Under Dask's nanny, a run cannot start the processes that load images. {_START_WORKERS}")
    if not run.arm.path.parent.is_dir():
        raise UserError(f"A worker cannot see {run.arm.path.parent}. All machines must share the study's files")
    with suppress(_StoppedError):
        stop_if_asked()
        finish_run(setup, run, device, stop_if_asked)
