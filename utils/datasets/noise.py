"""The label noise of the Alpha-IoU paper's robustness experiment (arXiv 2110.13675)."""

from dataclasses import replace

import numpy as np

from utils.boxes import xywh2xyxy, xyxy2xywh
from utils.datasets.split import Split


def with_label_noise(split: Split, level: float, seed: int) -> Split:
    """A copy whose box centres moved by up to `level` of the box's size, and whose sides scaled by 1 ± `level`."""
    if not level:
        return split
    clean = xyxy2xywh(split.boxes)
    draws = np.random.default_rng(seed).uniform(-level, level, clean.shape).astype(np.float32)
    noisy = clean + draws * np.tile(clean[:, 2:], 2)
    noisy[:, :2] = noisy[:, :2].clip(0, 1)  # so that some of every box stays in the image

    row = np.repeat(np.arange(len(clean)), np.diff(split.point_starts))  # polygons follow their boxes
    points = (split.points - clean[row, :2]) * (1 + draws[row, 2:]) + noisy[row, :2]
    return replace(split, boxes=xywh2xyxy(noisy).clip(0, 1), points=points.clip(0, 1))
