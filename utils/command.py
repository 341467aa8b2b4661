"""What every command does around its work. Process-wide settings are made here, and never by an import."""

import ctypes
import gc
import io
import os
import platform
import signal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from utils.console import write
from utils.errors import UserError
from utils.options.base import Options
from utils.plugins import describe_fault, load_plugins

Chosen = TypeVar("Chosen", bound=Options)

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def run_command(
    options: type[Chosen], work: Callable[[Chosen], object], arguments: Sequence[str] | None, program: str | None
) -> int:
    """Parse `arguments`, do the `work`, and return the exit status."""
    try:
        chosen = options.from_arguments(arguments, program)
        tune_process()
        if isinstance(sys.stdout, io.TextIOWrapper):  # a log in a legacy encoding cannot hold every name
            sys.stdout.reconfigure(errors="backslashreplace")
        signal.signal(signal.SIGTERM, _interrupt)
        warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds")  # Pillow's; we have a limit of our own
        load_plugins(chosen.plugin)
        work(chosen)
    except Exception as error:
        fault = describe_fault(error)
        if not fault and not isinstance(error, UserError | OSError):
            raise
        write(f"Error: {fault or error}", sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        write(f"\nStopped. {interruption}".rstrip(), sys.stderr)
        return 130
    finally:
        gc.freeze()  # or the interpreter walks all of torch's objects on its way out
    return 0


def run_keywords(options: type[Chosen], work: Callable[[Chosen], Any], keywords: Mapping[str, Any]) -> Any:
    """The same work from Python, which leaves the process's settings alone and lets errors rise."""
    chosen = options.from_keywords(keywords)
    load_plugins(chosen.plugin)
    return work(chosen)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def tune_process() -> None:
    """To be called before torch is imported."""
    # torch's idle threads would spin for milliseconds, on cores that readers, writers and other runs are waiting for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # Each full garbage collection walks all of torch's objects. At the default rate they take a tenth of a large scan.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    # Huge pages for large tensors: fewer page faults and TLB misses. Without the kernel's support, torch would warn.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # glibc hands large blocks back to the kernel, so each step would page-fault on all its activations anew.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)
