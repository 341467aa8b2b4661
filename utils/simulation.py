"""The regression simulation of the DIoU paper (arXiv 1911.08287): gradient descent on the boxes themselves.

Lengths are in the paper's units, in which a target has area 1. Boxes are (4, cases) rows of x, y, w and h, so that
each component is contiguous.
"""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from utils.box_pairs import Box, BoxPair
from utils.console import progress, say
from utils.errors import UserError
from utils.files import new_run_folder
from utils.hyp import Hyp, parse_loss
from utils.loss import moved_mean
from utils.metrics import LossSettings, box_loss, loss_keys
from utils.options.simulate import SimulateOptions
from utils.reports.simulation_plots import AlphaCurve, Descent, plot_alphas, plot_errors, plot_paths, plot_starts
from utils.reports.tables import text_table

CENTRE, RADIUS = 10.0, 3.0
RATIOS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)  # width over height
AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
STEP_SIZES = (0.1,) * 160 + (0.01,) * 20 + (0.001,) * 20

# MPDIoU and NWD need pixels. A unit is a cell of the coarsest stock level, so the targets centre on a 640-pixel image.
UNIT_PIXELS = 32
IMAGE_SIZE = (2 * CENTRE * UNIT_PIXELS,) * 2

SMALLEST_SIDE = 1e-3  # a step past zero would leave a side with no gradient to bring it back
CHUNK = 65_536  # cases at a time: enough to share among threads, and few enough for a loss's tensors to stay in cache
SHOWN_CASE = (11.6, 11.2, math.sqrt(6), math.sqrt(2 / 3)), (CENTRE, CENTRE, math.sqrt(1 / 2), math.sqrt(2))
SHOWN_ITERATIONS = (0, 10, 50, 100, 200)


@dataclass(frozen=True)
class Cases:
    """Every start shape against every target, at every point. A point's cases are neighbours."""

    points: Tensor  # (points, 2)
    starts: Tensor  # (4, cases)
    targets: Tensor  # (4, cases)

    def nearest(self, start: tuple[float, ...], target: tuple[float, ...]) -> int:
        distances = (self.starts.T - torch.tensor(start)).norm(dim=1)
        return int((distances + (self.targets.T - torch.tensor(target)).norm(dim=1)).argmin())


@dataclass(frozen=True)
class Simulation:
    folder: Path
    descents: list[Descent]


def simulate(options: SimulateOptions) -> Simulation:
    """Run each loss on the same cases, and write the errors and the plots."""
    losses = {hyp.loss_name: hyp for hyp in map(_read_loss, options.losses)}
    folder = new_run_folder(options.project, options.name, options.exist_ok)
    cases = make_cases(options.points)
    say(f"{cases.starts.shape[1]:,} cases, {len(STEP_SIZES)} iterations. Mean L1 distance to the target:")
    descents = [descend(cases, hyp, name) for name, hyp in losses.items()]

    rows = [[descent.name, *descent.errors[list(SHOWN_ITERATIONS)].tolist()] for descent in descents]
    say(text_table(["Iteration", *map(str, SHOWN_ITERATIONS)], rows))
    _write_errors(descents, folder / "errors.csv")
    plot_errors(descents, folder / "errors.png")
    plot_starts(descents, cases.points.numpy(), folder / "starts.png")
    plot_paths(descents, folder / "paths.png")
    plot_alphas([alpha_curve(alpha) for alpha in options.alphas], folder / "alphas.png")
    say(f"Results are in {folder}")
    return Simulation(folder, descents)


def make_cases(points: int) -> Cases:
    """The points lie on a sunflower spiral, which covers the disc more evenly than random draws and needs no seed."""
    index = torch.arange(points, dtype=torch.float64)
    radii, angles = RADIUS * ((index + 0.5) / points).sqrt(), index * math.pi * (3 - math.sqrt(5))
    centres = (CENTRE + radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1)).float()

    area, ratio, target_ratio = torch.cartesian_prod(*map(torch.tensor, (AREAS, RATIOS, RATIOS))).T
    starts, targets = torch.full((2, 4, points, len(area)), CENTRE)
    starts[:2] = centres.T[..., None]
    starts[2], starts[3] = (area * ratio).sqrt(), (area / ratio).sqrt()
    targets[2], targets[3] = target_ratio.sqrt(), target_ratio.rsqrt()
    return Cases(centres, starts.flatten(1), targets.flatten(1))


def descend(cases: Cases, settings: LossSettings, name: str) -> Descent:
    """Move every box by B <- B - step (2 - IoU) dL/dB. Wise-IoU's running mean is that of all cases together."""
    boxes, shown = cases.starts.clone(), cases.nearest(*SHOWN_CASE)
    count = boxes.shape[1]
    chunks = list(zip(boxes.split(CHUNK, 1), cases.targets.split(CHUNK, 1), strict=True))

    def mean_error() -> float:
        return sum(float(torch.dist(part, targets, 1)) for part, targets in chunks) / count

    running_mean = torch.ones(())
    errors, path = [mean_error()], [boxes[:, shown].clone()]
    for step_size in progress(STEP_SIZES, name):
        iou_loss = sum(_step(part, targets, settings, step_size, running_mean) for part, targets in chunks)
        running_mean = moved_mean(running_mean, torch.tensor([iou_loss, count]))
        errors.append(mean_error())
        path.append(boxes[:, shown].clone())

    final_errors = (boxes - cases.targets).abs_().sum(0).view(len(cases.points), -1).mean(1)
    return Descent(
        name, np.array(errors), final_errors.numpy(), torch.stack(path).numpy(), cases.targets[:, shown].numpy().copy()
    )


def alpha_curve(alpha: float) -> AlphaCurve:
    """Alpha-IoU's loss and its slope, for a box inside its target whose width is the IoU."""
    widths = torch.linspace(0.005, 1, 200, requires_grad=True)
    one = torch.ones(())
    pair = BoxPair(Box(one, one, widths, one), Box(one, one, one, one))
    losses = box_loss(pair, LossSettings(iou_type="iou", alpha=alpha)).loss
    (slopes,) = torch.autograd.grad(losses.sum(), pair.iou)
    return AlphaCurve(alpha, pair.iou.detach().numpy(), losses.detach().numpy(), slopes.abs().numpy())


def _step(boxes: Tensor, targets: Tensor, settings: LossSettings, step_size: float, running_mean: Tensor) -> float:
    """Move `boxes` in place. Returns their sum of 1 - IoU before the move."""
    predictions = [(component * UNIT_PIXELS).requires_grad_() for component in boxes]
    pair = BoxPair(Box(*predictions), Box(*targets * UNIT_PIXELS))
    losses = box_loss(pair, settings, IMAGE_SIZE, running_mean).loss
    gradients = torch.autograd.grad(losses.sum(), predictions, materialize_grads=True)
    with torch.no_grad():
        boost = 2 - pair.iou
        for component, gradient in zip(boxes, gradients, strict=True):
            component.addcmul_(boost, gradient, value=-step_size * UNIT_PIXELS)  # the gradient is for one pixel
        boxes[2:].clamp_(min=SMALLEST_SIDE)
        return float((1 - pair.inner_iou(settings.inner_ratio)).sum())


def _read_loss(text: str) -> Hyp:
    source = f"--losses {text}"
    values = parse_loss(text, source)
    hyp = Hyp().updated(values, source)
    useful = [key for key in loss_keys() if key != "obj_target"]
    if unused := [key for key in values if key not in useful]:
        raise UserError(f"{source}: {', '.join(unused)} has no effect on a simulation. Valid: {', '.join(useful[1:])}")
    return hyp


def _write_errors(descents: list[Descent], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["iteration", *(descent.name for descent in descents)])
        for iteration, errors in enumerate(zip(*(descent.errors for descent in descents), strict=True)):
            writer.writerow([iteration, *(f"{error:.6g}" for error in errors)])
