"""Drawing in a second process. matplotlib holds the interpreter's lock, so a thread would stall the work instead.

The process is a plain subprocess. That of concurrent.futures would run a script without a `__main__` guard again, and
loky starts three processes, which outlive a parent that is killed.
"""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

# Takes over our import path, and then calls `_serve`. Ctrl-C is the parent's to handle.
_START = (
    "import pickle, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "sys.path[:] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer)()"
)


class Painter:
    """Runs drawing functions in the order given. Leaving the `with` block waits for them, and raises their errors."""

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._messenger = ThreadPoolExecutor(1, "painter")
        self._jobs: list[Future[None]] = []
        self._send(pickle.dumps(sys.path) + pickle.dumps(_serve))
        self.draw(_warm_up)
        return self

    def draw(self, function: Callable[..., object], *arguments: Any) -> None:
        """Order `function(*arguments)`, a module's own function, and return at once. The arguments are copied."""
        self._jobs.append(self._messenger.submit(self._order, pickle.dumps((function, arguments), protocol=5)))

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                for job in self._jobs:
                    job.result()
        finally:
            self._process.kill()  # idle by now, unless the work has failed or was interrupted
            self._messenger.shutdown(cancel_futures=True)
            with suppress(OSError), self._process:  # closing a pipe flushes it, which fails if an order was cut off
                pass
            self._process.wait()

    def _send(self, message: bytes) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(message)
        self._process.stdin.flush()

    def _order(self, message: bytes) -> None:
        assert self._process.stdout is not None
        try:
            self._send(message)
            error = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise ChildProcessError("The process that draws the plots has ended early") from None
        if error is not None:
            raise error


def _serve() -> None:
    """Answer each order with None or its error, until the parent is gone."""
    answers, sys.stdout = sys.stdout.fileno(), sys.stderr  # what a function prints is not an answer
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            answer = None
            try:
                function(*arguments)
            except Exception as error:
                error.add_note("".join(traceback.format_tb(error.__traceback__)))
                answer = error
            os.write(answers, pickle.dumps(answer))


def _warm_up() -> None:
    """Import matplotlib and load its font while the parent is still busy with other things."""
    from utils.reports.figures import figure_bytes, new_figure

    figure_bytes(new_figure((1, 1), margins=(0.4, 0.4, 0.1, 0.1))[0])
    gc.freeze()  # so that no collection during a plot walks matplotlib's modules
