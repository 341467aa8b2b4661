"""Runs each row for us and for the baseline in turn, and prints a Markdown table."""

import platform
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import PositiveInt

from benchmarks.accuracy import make_tasks, print_from_scratch, print_time_to_accuracy
from benchmarks.process import CommandFailed, peak_memory, seconds
from benchmarks.rows import ROWS, Row
from benchmarks.rules import RULES, print_rule_gains
from benchmarks.sides import Side, ours, peer, plain
from benchmarks.workspace import Workspace
from utils.command import run_command
from utils.console import say, warn
from utils.errors import UserError, did_you_mean
from utils.files import new_run_folder
from utils.options.base import Flag, Options, Text

OWN_TABLES = "losses", "growth", "formats"
SUITE_TABLES = "accuracy", "scratch", "rules"
LONG_TABLES = *SUITE_TABLES, "tiles", "suspects"  # only where they are named


class BenchmarkOptions(Options):
    """Time this trainer beside upstream YOLOv5 or, without --peer, beside itself with every fast path turned off."""

    peer: Path | None = None
    """The Python of an environment with yolov5==7.0.14; it is run without a network, which needs Linux"""
    data: Text = "coco128.yaml"
    """The dataset of most rows"""
    other_data: Text = "shapes.yaml"
    """The dataset of the rows at 320 pixels"""
    weights: Text = "yolov5n.pt"
    """Weights in YOLOv5's own format, for the classes of --data"""
    device: Text = "cpu"
    """cpu, or a GPU number such as 0"""
    repeats: PositiveInt = 3
    """Timed runs of each row and side, after one that warms caches and measures memory; for the suite, seeds"""
    only: Annotated[list[str], Flag(metavar="ROW")] = [*ROWS, *OWN_TABLES]
    """The rows to run; the long ones (accuracy, scratch, rules, tiles and suspects) run only where they are named"""
    suite: Annotated[list[str], Flag(metavar="DATA@IMGSZ")] = ["shapes.yaml@128"]
    """The datasets of accuracy, scratch and rules, each with its image size"""
    rules: Annotated[list[str], Flag(metavar="RULE")] = list(RULES)
    """The rules of the automatic recipe that are turned off, one at a time"""
    output: Path | None = None
    """The folder for their results and plot; by default a new one. Runs that it already holds are not repeated"""


def benchmark(options: BenchmarkOptions) -> None:
    for name in options.only:
        if name not in (known := [*ROWS, *OWN_TABLES, *LONG_TABLES]):
            raise UserError(f"There is no row '{name}'.{did_you_mean(name, known)}")
    for name in options.rules:
        if name not in RULES:
            raise UserError(f"There is no rule '{name}'.{did_you_mean(name, RULES)}")
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Path(scratch), options.data, options.other_data, options.weights, options.device)
        baseline = peer(options.peer, workspace) if options.peer else plain(workspace)
        say(f"{platform.platform()}, {psutil.cpu_count()} cores, device {options.device}. Baseline: {baseline.title}")
        if rows := [ROWS[name] for name in options.only if name in ROWS]:
            say("\n| Work | Baseline | Ours | Times as fast | Baseline, GB | Ours, GB |\n|---|---|---|---|---|---|")
        for row in rows:
            say(
                compare(row, [ours(workspace) if row.against_ourselves else baseline, ours(workspace)], options.repeats)
            )
        if "losses" in options.only:
            from benchmarks.losses import print_loss_costs

            print_loss_costs(workspace, options.repeats)
        if "growth" in options.only:
            from benchmarks.growth import print_growth

            print_growth(workspace)
        if "formats" in options.only:
            from benchmarks.formats import print_formats

            print_formats(workspace, options.repeats)
        if "tiles" in options.only:
            from benchmarks.tiles import print_tiles

            print_tiles(workspace)
        if "suspects" in options.only:
            from benchmarks.suspects import print_suspects

            print_suspects(workspace, options.repeats)
        if set(SUITE_TABLES) & set(options.only):
            output = options.output or new_run_folder(Path("runs/benchmark"), "exp")
            output.mkdir(parents=True, exist_ok=True)
            tasks = make_tasks(options.suite, workspace, output)
            if "accuracy" in options.only:
                print_time_to_accuracy(tasks, baseline, options.repeats)
            if "scratch" in options.only:
                print_from_scratch(tasks, options.repeats)
            if "rules" in options.only:
                print_rule_gains(tasks, options.repeats, options.rules)


def compare(row: Row, sides: list[Side], repeats: int) -> str:
    """The row's line: medians, with half the range as the spread. What the baseline cannot do stays empty."""
    jobs, memory = {}, ["", ""]
    for index, (side, work) in enumerate(zip(sides, (row.against_ourselves or row.work, row.work), strict=True)):
        try:
            job = work(side)
            memory[index] = f"{peak_memory(job) / 1e9:.2f}"
            jobs[index] = job
        except CommandFailed as error:
            if not side.is_peer:
                raise
            warn(f"The peer cannot do '{row.title}': {str(error).splitlines()[-1]}")
    rounds = [{index: seconds(job) for index, job in jobs.items()} for _ in range(repeats)]
    times = [
        summary([took[index] * row.scale for took in rounds], row.unit) if index in jobs else "" for index in (0, 1)
    ]
    ratio = summary([took[0] / took[1] for took in rounds], "") if len(jobs) == 2 else ""
    return "| " + " | ".join([row.title, *times, ratio, *memory]) + " |"


def summary(values: list[float], unit: str) -> str:
    middle = statistics.median(values)
    digits = 1 if middle >= 10 else 2
    return f"{middle:.{digits}f} ± {(max(values) - min(values)) / 2:.{digits}f} {unit}".rstrip()


if __name__ == "__main__":
    sys.exit(run_command(BenchmarkOptions, benchmark, None, "python -m benchmarks"))
