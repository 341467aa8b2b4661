"""How well anchors fit the labels, and fitting new ones. Sizes here are (width, height) in input pixels."""

import numpy as np
import torch

from models.heads import Head
from utils.datasets.split import Split

GOOD_COVERAGE = 0.98
MAX_FITTED_BOXES = 20_000  # a sample of this size places nine anchors as well as millions do
GENERATIONS = 1000


def label_sizes(split: Split, imgsz: int) -> np.ndarray:
    """(m, 2) sizes of the objects, with each image's long side at `imgsz`."""
    image_sizes = split.sizes[:, ::-1] * (imgsz / split.sizes.max(1, keepdims=True))
    sizes = (split.boxes[:, 2:] - split.boxes[:, :2]) * image_sizes[split.image_of_row]
    return sizes[split.ordinary].astype(np.float32)


def anchor_pixels(head: Head) -> np.ndarray:
    """(levels x anchors, 2)."""
    return (head.anchors.cpu() * head.stride.cpu().view(-1, 1, 1)).flatten(0, 1).numpy()


def coverage(sizes: np.ndarray, anchors: np.ndarray, anchor_t: float) -> float:
    """The share of objects that some anchor matches: the best recall that training can reach."""
    return float((_best_fit(sizes, anchors) > 1 / anchor_t).mean())


def adapt_anchors(head: Head, sizes: np.ndarray, anchor_t: float, seed: int, enough: float = GOOD_COVERAGE) -> str:
    """Replace the head's anchors where they cover too few objects and new ones cover more. Says what was done."""
    rng = np.random.default_rng(seed)
    jittered = sizes * rng.uniform(0.9, 1.1, (len(sizes), 1)).astype(np.float32)
    before = 0 if head.anchors_are_placeholders else coverage(jittered, anchor_pixels(head), anchor_t)
    if before > enough:
        return f"Anchors: kept; they match {before:.1%} of the objects"
    anchors = fit_anchors(sizes, head.nl * head.na, anchor_t, rng)
    after = coverage(jittered, anchors, anchor_t)
    if after <= before and not head.anchors_are_placeholders:
        return f"Anchors: kept; they match {before:.1%} of the objects, and refitted ones no more"
    place_in_size = head.stride.cpu().argsort().argsort()  # the smallest anchors go to the finest level
    head.set_anchors(torch.from_numpy(anchors).view(head.nl, head.na, 2)[place_in_size])
    listed = " ".join(f"{width:.0f}x{height:.0f}" for width, height in anchors)
    return f"Anchors: refitted to {listed}; they match {after:.1%} of the objects, up from {before:.1%}"


def fit_anchors(sizes: np.ndarray, count: int, anchor_t: float, rng: np.random.Generator) -> np.ndarray:
    """(count, 2) anchors from small to large: k-means, then mutation on the measure that assignment uses."""
    from scipy.cluster.vq import kmeans

    sizes = rng.permutation(sizes.clip(2))[:MAX_FITTED_BOXES]  # the warp drops anything under 2 pixels
    spread = sizes.std(0) + 1e-3
    centres, _ = kmeans(sizes / spread, min(count, len(sizes)), iter=10, seed=rng)
    anchors = np.resize(centres * spread, (count, 2))  # repeats centres where there are too few distinct sizes

    def fitness(candidate: np.ndarray) -> float:
        fit = _best_fit(sizes, candidate)
        return float((fit * (fit > 1 / anchor_t)).mean())

    best = fitness(anchors)
    for _ in range(GENERATIONS):
        mutant = (anchors * np.exp(rng.normal(0, 0.1 * rng.random(), anchors.shape))).clip(2).astype(np.float32)
        if (score := fitness(mutant)) > best:
            anchors, best = mutant, score
    return anchors[np.argsort(anchors.prod(1))].astype(np.float32)


def _best_fit(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """(m,) in (0, 1]: for each object's best anchor, the worse of its two side ratios."""
    widths, heights = sizes[:, 0] / anchors[:, :1], sizes[:, 1] / anchors[:, 1:]  # (anchors, m)
    return np.minimum(np.minimum(widths, heights), 1 / np.maximum(widths, heights)).max(0)
