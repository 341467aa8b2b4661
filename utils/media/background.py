"""Work on threads beside the network, with a bound on how much of it may wait in memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

Result = TypeVar("Result")


def run_ahead(jobs: Iterable[Callable[[], Result]], threads: int, depth: int) -> Generator[Result, None, None]:
    """The results of `jobs` in order, with at most `depth` computed before they are asked for."""
    pool = ThreadPoolExecutor(threads, "reader")
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class RunBehind:
    """Does jobs in order on one thread. Leaving the `with` block, even by Ctrl-C, finishes those that were given."""

    def __init__(self, depth: int) -> None:
        self._pool, self._depth = ThreadPoolExecutor(1, "writer"), depth
        self._pending: deque[Future[None]] = deque()

    def submit(self, job: Callable[[], None]) -> None:
        """Waits while more than `depth` jobs do, and raises the errors of earlier ones."""
        self._pending.append(self._pool.submit(job))
        while len(self._pending) > self._depth:
            self._pending.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()
        for job in self._pending:
            job.result()
