"""Comparing what an export gives with what it should give. A difference is a ValueError."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from models.yolo import Model
from utils.inference.exported import Exported
from utils.inference.nms import NmsSettings, suppress

FLOAT32_TOLERANCE = 2e-3  # for the worst box
FLOAT16_TOLERANCE = 0.03  # for the mean box. With yolov5n that is 0.005, and the worst of a sound export reaches 0.08
TRIED_CANDIDATES = 500
MATCHED_SHARE = 0.98  # rounding may decide an overlap at NMS's threshold either way


def sample_images(batch: int, height: int, width: int) -> Tensor:
    """Seeded colour blotches, which are nearer to photographs than noise is."""
    coarse = torch.rand(batch, 3, height // 16 + 2, width // 16 + 2, generator=torch.Generator().manual_seed(0))
    return functional.interpolate(coarse, (height, width), mode="bilinear")


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn off TF32, with which recent NVIDIA GPUs round the inputs of float32 convolutions to ten bits."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


@torch.no_grad()
def check_predictions(exported: Exported | Model, model: Model, images: Tensor, *, half: bool) -> float:
    """The largest difference from `model`: absolute for probabilities, and for boxes in units of their size."""
    expected = model(images)[0]
    found = exported(images)[0] if isinstance(exported, Model) else exported(images).cpu()
    if found.shape != expected.shape or exported.names != model.names:
        raise ValueError(f"it has other class names or another output than the model: {tuple(found.shape)}")
    units = torch.ones_like(expected)
    units[..., :4] = expected[..., 2:4].clamp(min=float(model.stride.max())).repeat(1, 1, 2)
    differences = ((found - expected).abs() / units).amax(2)  # (batch, boxes)
    difference, tolerance = (differences.mean(), FLOAT16_TOLERANCE) if half else (differences.max(), FLOAT32_TOLERANCE)
    if not difference <= tolerance:  # NaN too
        raise ValueError(f"its output differs from the model's by {difference:.2g}, and {tolerance} is allowed")
    return float(differences.max())


def lenient_threshold(predictions: Tensor) -> float:
    """A confidence that the best few hundred of the first image's (boxes, 5 + nc) predictions pass."""
    confidence = predictions[0, :, 4] * predictions[0, :, 5:].amax(1)
    return 0.99 * float(confidence.topk(min(TRIED_CANDIDATES, len(confidence))).values[-1])


def check_detections(found: Tensor, predictions: Tensor, settings: NmsSettings) -> None:
    """A graph's (n, 7) detections must be what our NMS keeps of the same (batch, boxes, 5 + nc) `predictions`."""
    for image, ours in enumerate(suppress(list(predictions), settings)):
        theirs = found[found[:, 0] == image, 1:]
        matched = (torch.cdist(ours, theirs, p=float("inf")) < 0.01).any(1).sum()
        if matched < MATCHED_SHARE * max(len(ours), len(theirs)):
            raise ValueError(f"its NMS keeps {len(theirs)} boxes, of which {matched} are among our {len(ours)}")
