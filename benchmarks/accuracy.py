"""Time to accuracy: how soon the default recipe reaches the mAP that the baseline has after 100 epochs.

Both sides have their default flags, and our val.py scores the weights of both. On a CPU, a run has one thread and is
timed in CPU seconds, so that other work on the machine does not lengthen it.
"""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import val
from benchmarks.process import cpu_seconds, seconds
from benchmarks.sides import Side, ours
from benchmarks.workspace import Workspace, copy_dataset
from utils.console import say, silence
from utils.errors import UserError
from utils.files import replacing
from utils.reports.figures import ACCENT, MUTED, add_legend, new_figure, plain_text, save_figure
from utils.yaml_file import ROOT

BASELINE_EPOCHS, SAVE_PERIOD = 100, 10
STANDARD_EPOCHS, SCRATCH_EPOCHS = 15, 30
OUR_EPOCHS = 5, 10, 12, STANDARD_EPOCHS, 20, 30, 50, 100  # each is a whole run, since the schedule follows the length


class Point(NamedTuple):
    epochs: int
    seconds: float
    map: float  # mAP50-95, in points


@dataclass(frozen=True)
class Task:
    """One dataset at one size. Each finished run leaves its points in `output`, where a later call finds them."""

    title: str
    data: Path
    imgsz: int
    workspace: Workspace
    output: Path

    @property
    def heading(self) -> str:
        return f"{self.title}, {self.imgsz} px"

    def baseline(self, side: Side) -> list[Point]:
        recipe = [] if side.is_peer else ["--hyp", "hyp.scratch-low.yaml"]
        return self._points("baseline", side, BASELINE_EPOCHS, "--save-period", SAVE_PERIOD, *recipe)

    def ours(self, epochs: int, seeds: int, *, from_scratch: bool = False) -> list[Point]:
        start = ["--weights", "", "--cfg", ROOT / "models/yolov5n.yaml"] if from_scratch else []
        return self.ends("scratch" if from_scratch else "ours", ours(self.workspace), epochs, seeds, *start)

    def ends(self, kind: str, side: Side, epochs: int, seeds: int, *flags: object) -> list[Point]:
        """The end of each seed's run. `kind` names these runs in `output`."""
        return [
            self._points(f"{kind}-{epochs}-{seed}", side, epochs, "--seed", seed, *flags)[-1] for seed in range(seeds)
        ]

    def _points(self, name: str, side: Side, epochs: int, *flags: object) -> list[Point]:
        file = self.output / f"{self.title}-{self.imgsz}-{name}.json"
        if not file.exists():
            points = self._train(side, epochs, *flags)
            with replacing(file) as partial:
                partial.write_text(json.dumps(points))
        return [Point(*values) for values in json.loads(file.read_text())]

    def _train(self, side: Side, epochs: int, *flags: object) -> list[Point]:
        """A checkpoint from the middle of the run gets its share of the time."""
        with tempfile.TemporaryDirectory() as project:
            job = side.job(
                *("train", "--data", self.data, "--weights", self.workspace.weights, "--imgsz", self.imgsz),
                *("--epochs", epochs, "--project", project, *flags),
            )
            if self.workspace.device == "cpu":
                took = cpu_seconds(replace(job, environment=job.environment | {"OMP_NUM_THREADS": "1"}))
            else:
                took = seconds(job)
            weights = Path(project, "exp/weights")
            files = {int(file.stem.removeprefix("epoch")) + 1: file for file in weights.glob("epoch*.pt")}
            files[epochs] = weights / "last.pt"
            return [Point(done, took * done / epochs, self._score(files[done], project)) for done in sorted(files)]

    def _score(self, weights: Path, project: str) -> float:
        options = {"imgsz": self.imgsz, "device": self.workspace.device, "project": project, "map_only": True}
        with silence():
            return 100 * float(val.run(data=self.data, weights=weights, plots=False, **options)[0][3])


def make_tasks(suite: list[str], workspace: Workspace, output: Path) -> list[Task]:
    tasks = []
    for index, entry in enumerate(suite):
        name, _, side = entry.rpartition("@")
        if not name or not side.isdecimal():
            raise UserError(f"--suite takes DATA@IMGSZ, as in bccd/data.yaml@320, not '{entry}'")
        title = Path(name).absolute().parent.name if Path(name).stem == "data" else Path(name).stem
        tasks.append(Task(title, copy_dataset(name, workspace.folder / f"suite{index}"), int(side), workspace, output))
    return tasks


def print_time_to_accuracy(tasks: list[Task], baseline: Side, seeds: int) -> None:
    say(
        f"\n| Dataset | Baseline, {BASELINE_EPOCHS} epochs | Ours, {STANDARD_EPOCHS} epochs "
        "| Ours reaches the baseline's mAP | Times as soon |\n|---|---|---|---|---|"
    )
    curves = []
    for task in tasks:
        theirs, runs = task.baseline(baseline), {}
        goal, reached = theirs[-1], None
        for epochs in OUR_EPOCHS:
            runs[epochs] = task.ours(epochs, seeds)
            if not reached and (point := _mean(runs[epochs])).map >= goal.map:
                reached = point
            if reached and epochs >= STANDARD_EPOCHS:
                break
        cells = [task.heading, _cell([goal]), _cell(runs[STANDARD_EPOCHS]), "never", ""]
        if reached:
            cells[3:] = (
                f"{reached.epochs} epochs: {_cell(runs[reached.epochs])}",
                f"{goal.seconds / reached.seconds:.1f}",
            )
        say(f"| {' | '.join(cells)} |")
        curves.append((theirs, [_mean(points) for points in runs.values()]))
    _plot(tasks, curves, baseline, path := tasks[0].output / "time-to-accuracy.png")
    say(f"\nThe plot is {path}")


def print_from_scratch(tasks: list[Task], seeds: int) -> None:
    say(f"\n| Dataset | Ours from scratch, {SCRATCH_EPOCHS} epochs |\n|---|---|")
    for task in tasks:
        say(f"| {task.heading} | {_cell(task.ours(SCRATCH_EPOCHS, seeds, from_scratch=True))} |")


def _mean(points: list[Point]) -> Point:
    return Point(points[0].epochs, mean(point.seconds for point in points), mean(point.map for point in points))


def _cell(points: list[Point]) -> str:
    """The mean, and the standard deviation over seeds."""
    spread = f" ± {stdev(point.map for point in points):.1f}" if len(points) > 1 else ""
    return f"{_mean(points).map:.1f}{spread} in {_mean(points).seconds:.0f} s"


def _plot(tasks: list[Task], curves: list[tuple[list[Point], list[Point]]], baseline: Side, path: Path) -> None:
    figure, panels = new_figure((max(3.6 * len(tasks), 6), 3.4), 1, len(tasks))
    for axes, task, (theirs, own) in zip(panels, tasks, curves, strict=True):
        lines = [
            axes.plot([point.seconds for point in points], [point.map for point in points], "o-", color=colour, ms=4)[0]
            for points, colour in ((own, ACCENT), (theirs, MUTED))
        ]
        axes.axhline(theirs[-1].map, color=MUTED, linestyle=":", linewidth=1)
        axes.set(xlabel="CPU seconds" if task.workspace.device == "cpu" else "Seconds", xlim=(0, None), ylim=(0, None))
        plain_text([axes.set_title(task.heading, fontsize=11)])
    panels[0].set_ylabel("mAP50-95")
    other = baseline.title if baseline.is_peer else "v6.1's recipe, without fast paths"
    labels = ["yolov5-iou: each point is a whole run", f"{other}: one run of {BASELINE_EPOCHS} epochs"]
    add_legend(figure, lines, labels, loc="outside upper center", ncols=min(len(tasks), 2))
    save_figure(figure, path)
