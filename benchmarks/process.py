"""The time and memory of whole processes."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from utils.errors import UserError

SAMPLING_SECONDS = 0.05


class CommandFailed(UserError):  # noqa: N818
    pass


@dataclass(frozen=True)
class Job:
    commands: Sequence[Sequence[str]]  # run one after the other, in a new folder
    environment: dict[str, str]
    status: int = 0
    times_itself: bool = False  # its last line is the seconds that count


def seconds(job: Job) -> float:
    took, output = run(job, subprocess.Popen.wait)
    return float(output.split()[-1]) if job.times_itself else took


def cpu_seconds(job: Job) -> float:
    """User and system time, of all its processes."""
    before = os.times()
    run(job)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def peak_memory(job: Job) -> int:
    """Bytes, of all its processes together. Sampling slows them, so such a run is never timed."""
    samples = [0]

    def watch(process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None:
            with suppress(psutil.Error):
                samples.append(family_memory(psutil.Process(process.pid)))
            time.sleep(SAMPLING_SECONDS)

    run(job, watch)
    return max(samples)


def family_memory(parent: psutil.Process) -> int:
    """On Linux, pages that several processes share count once."""
    usages = [process.memory_full_info() for process in (parent, *parent.children(recursive=True))]
    return sum(getattr(usage, "pss", usage.rss) for usage in usages)


def run(job: Job, wait: Callable[[subprocess.Popen[bytes]], object] = subprocess.Popen.wait) -> tuple[float, str]:
    """The seconds and the output."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as file:
        start = time.perf_counter()
        for command in job.commands:
            with subprocess.Popen(command, cwd=folder, env=job.environment, stdout=file, stderr=file) as process:
                wait(process)
            if process.returncode != job.status:
                raise CommandFailed(f"{' '.join(command)} failed:\n{log.read_text('utf-8', 'replace')[-2000:].strip()}")
        return time.perf_counter() - start, log.read_text("utf-8", "replace")
