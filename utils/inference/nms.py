"""Non-maximum suppression of a whole batch, on the device that holds it. Only the kept boxes go to the host.

Each kind gives exactly the result of its textbook loop, and no time limit cuts it short.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from utils.box_pairs import Box, BoxPair
from utils.boxes import xywh2xyxy
from utils.options.inference import NmsKind

MAX_CANDIDATES = 30_000  # the best of an image, with `multi_label`, which multiplies their number by the classes'
VOTER_CONF, VOTER_IOU = 0.001, 0.6
_BLOCK = 512  # larger blocks score more pairs in vain; smaller ones pay more for each tensor call


@dataclass(frozen=True)
class NmsSettings:
    conf: float = 0.25  # the least objectness x class probability, exclusive
    iou: float = 0.45  # a box that overlaps a kept one by more than this is dropped
    max_det: int = 1000
    classes: Sequence[int] | None = None  # None keeps all
    agnostic: bool = False  # boxes of different classes suppress each other too
    multi_label: bool = False  # a box is a candidate for every class that passes, not only for its best
    kind: NmsKind = "iou"
    class_conf: Sequence[float] | None = None  # for each class, in place of `conf`

    @property
    def lowest_conf(self) -> float:
        return self.conf if self.class_conf is None else min(self.class_conf)

    @property
    def candidate_conf(self) -> float:
        """Boxes under the threshold vote too, so that a box does not move when the threshold does."""
        return min(self.lowest_conf, VOTER_CONF) if self.kind == "vote" else self.lowest_conf

    def thresholds(self, rows: Tensor) -> Tensor | float:
        """What the confidence of each of these (..., 6) rows must be above."""
        return self.conf if self.class_conf is None else rows.new_tensor(self.class_conf)[rows[..., 5].long()]


def suppress(candidates: Sequence[Tensor], settings: NmsSettings) -> list[Tensor]:
    """From each image's (n, 5 + nc) xywh, objectness and class probabilities to (kept, 6) xyxy, confidence and class.

    The results are on the CPU, with the most confident first.
    """
    rows, image = _ranked(candidates, settings)
    chosen = (_soft if settings.kind == "soft" else _greedy)(rows, image, len(candidates), settings)
    kept, kept_image = rows[chosen], image[chosen]
    if settings.kind == "vote":
        both = (_by_image(*pair, len(candidates)) for pair in ((kept, kept_image), (rows, image)))
        for winners, voters in zip(*both, strict=True):
            _vote(winners, voters, settings)
    kept = torch.column_stack([xywh2xyxy(kept[:, :4]), kept[:, 4:]])
    return list(_by_image(kept.cpu(), kept_image.cpu(), len(candidates)))


def _ranked(candidates: Sequence[Tensor], settings: NmsSettings) -> tuple[Tensor, Tensor]:
    """The (n, 6) xywh, confidence and class that pass, and their (n,) images. By image, and then best first."""
    values = torch.cat(list(candidates)).detach().float()
    lengths = torch.tensor([len(rows) for rows in candidates], device=values.device)
    scores = values[:, 5:] * values[:, 4:5]
    scores[~values[:, :4].sum(1).isfinite()] = 0
    if settings.multi_label:
        row, label = (scores > settings.candidate_conf).nonzero(as_tuple=True)
    else:
        (row,) = (scores.amax(1) > settings.candidate_conf).nonzero(as_tuple=True)
        label = scores[row].argmax(1)
    if settings.classes is not None:
        wanted = torch.isin(label, label.new_tensor(settings.classes))
        row, label = row[wanted], label[wanted]
    confidence, image = scores[row, label], torch.repeat_interleave(lengths)[row]
    order = ((image << 32) - confidence.view(torch.int32)).argsort(stable=True)  # positive floats sort as their bits do
    if settings.multi_label:
        order = order[_ranks(image) < MAX_CANDIDATES]
    return torch.column_stack([values[row[order], :4], confidence[order], label[order]]), image[order]


def _greedy(rows: Tensor, image: Tensor, images: int, settings: NmsSettings) -> Tensor:
    """The indices of the kept rows. Each image's candidates enter in blocks, best first, until it has `max_det`."""
    passing, block = rows[:, 4] > settings.thresholds(rows), torch.full_like(image, -1)
    block[passing] = _ranks(image[passing]) // _BLOCK
    kept = image.new_zeros(0)
    for number in range(len(rows)):
        has_room = image[kept].bincount(minlength=images) < settings.max_det
        (entering,) = ((block == number) & has_room[image]).nonzero(as_tuple=True)
        if not len(entering):
            break
        contest = torch.cat([kept, entering]).sort().values
        kept = contest[_survivors(rows[contest], image[contest], settings)]
    return kept[_ranks(image[kept]) < settings.max_det]


def _survivors(rows: Tensor, image: Tensor, settings: NmsSettings) -> Tensor:
    """Which of `rows`, best first within each image, greedy suppression keeps."""
    first, second = _neighbours(rows, image, settings)
    boxes = Box.from_xywh(rows[:, :4])
    pairs = BoxPair(*(Box(*(part.index_select(0, side) for part in boxes)) for side in (first, second)))
    overlap = pairs.iou - pairs.distance_ratio if settings.kind == "diou" else pairs.iou
    (clash,) = (overlap > settings.iou).nonzero(as_tuple=True)
    first, second = first[clash], second[clash]
    stronger, weaker = first.minimum(second), first.maximum(second)
    # Cluster-NMS (arXiv 2005.03572): only a kept box suppresses, so repeat until nothing changes.
    kept = torch.ones_like(image, dtype=torch.int32)
    while True:
        hits = torch.zeros_like(kept).scatter_add_(0, weaker, kept.index_select(0, stronger))
        if torch.equal(spared := (hits == 0).int(), kept):
            return kept.bool()
        kept = spared


def _neighbours(rows: Tensor, image: Tensor, settings: NmsSettings) -> tuple[Tensor, Tensor]:
    """Index pairs that include all whose IoU, and so all whose DIoU, passes the threshold.

    A pair's IoU is at most the share of either box's width that the other covers. So with boxes sorted by their left
    sides, each one's neighbours are the next few: those that start within (1 - threshold) of its width.
    """
    group = image if settings.agnostic else (image << 20) + rows[:, 5].long()
    left = rows[:, 0] - rows[:, 2] / 2
    reach = left + rows[:, 2].relu() * (1.001 - settings.iou)  # the slack covers rounding
    # In sixteenths of a pixel, and each image and class on its own stretch of the axis.
    starts, ends = ((group << 24) + (16 * x).clamp(-(2**22), 2**22).long() for x in (left, reach))
    starts, order = starts.sort()
    following = torch.arange(1, len(order) + 1, device=order.device)
    counts = torch.searchsorted(starts, ends[order] + 1, right=True) - following
    first = torch.repeat_interleave(counts)
    offsets = (following + counts - counts.cumsum(0)).index_select(0, first)
    return order.index_select(0, first), order.index_select(0, torch.arange(len(first), device=order.device) + offsets)


def _soft(rows: Tensor, image: Tensor, images: int, settings: NmsSettings) -> Tensor:
    """Linear Soft-NMS (arXiv 1704.04503). Returns the indices of the kept rows, whose confidence it lowers in place."""
    padded = pad_sequence(list(_by_image(rows, image, images)), batch_first=True)  # (images, n, 6)
    scores, boxes, labels = padded[..., 4].contiguous(), Box.from_xywh(padded[..., :4]), padded[..., 5]
    starts = torch.searchsorted(image, torch.arange(images, device=image.device))
    chosen, thresholds = [image.new_zeros(0)], settings.thresholds(padded)
    for _ in range(min(settings.max_det, scores.shape[1])):
        score, best = scores.mul_(scores > thresholds).max(1, keepdim=True)
        (passing,) = score[:, 0].nonzero(as_tuple=True)
        if not len(passing):
            break
        chosen.append(starts[passing] + best[passing, 0])
        rows[chosen[-1], 4] = score[passing, 0]
        iou = BoxPair(Box(*(part.gather(1, best) for part in boxes)), boxes).iou
        clash = (iou > settings.iou) & ((labels == labels.gather(1, best)) | settings.agnostic)
        scores.mul_(1 - iou * clash).scatter_(1, best, 0)
    kept = torch.cat(chosen)
    return kept[image[kept].argsort(stable=True)]


def _vote(winners: Tensor, voters: Tensor, settings: NmsSettings) -> None:
    """Box voting (arXiv 1505.01749): move each of the `winners` to the confidence-weighted mean of its voters."""
    boxes = Box.from_xywh(voters[:, :4].t().contiguous().t())
    for part in winners.split(64):  # bounds the (winners, voters) matrices
        near = BoxPair(Box.from_xywh(part[:, None, :4]), boxes).iou >= max(settings.iou, VOTER_IOU)
        weights = (near & ((part[:, 5:] == voters[:, 5]) | settings.agnostic)) * voters[:, 4]
        part[:, :4] = weights @ voters[:, :4] / weights.sum(1, keepdim=True)


def _ranks(image: Tensor) -> Tensor:
    """Each row's place within its image, from sorted image numbers."""
    counts = image.bincount()
    return torch.arange(len(image), device=image.device) - (counts.cumsum(0) - counts).index_select(0, image)


def _by_image(rows: Tensor, image: Tensor, images: int) -> Sequence[Tensor]:
    """Views of `rows`, from their sorted image numbers."""
    return rows.split(image.bincount(minlength=images).tolist())
