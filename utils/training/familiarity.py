"""How well a trained model already finds the objects of a dataset, whatever it calls them."""

import numpy as np
import torch

from utils.box_pairs import Box, BoxPair
from utils.boxes import box_scale
from utils.inference.nms import NmsSettings
from utils.inference.predictor import Predictor
from utils.inference.runtime import Runtime
from utils.loading.store import ImageStore

SAMPLED_IMAGES = 24
MIN_IOU = 0.5
_NMS = NmsSettings(conf=0.01, iou=0.6, max_det=300, agnostic=True)


def familiarity(runtime: Runtime, images: ImageStore) -> float:
    """The mean confidence with which the labels are found, from 0 to 1, with equal weight for each sampled image.

    Each of the model's classes stands for the dataset's class that it finds most, and counts only there. So a model
    that finds every dog, but is asked for breeds, gets a low value.
    """
    split = images.split
    labelled = np.unique(split.image_of_row[split.ordinary])
    sample = labelled[np.linspace(0, len(labelled) - 1, min(len(labelled), SAMPLED_IMAGES)).astype(int)].tolist()
    found = Predictor(runtime, _NMS, (images.imgsz, images.imgsz))([images[index] for index in sample])
    credit: dict[int, np.ndarray] = {}  # for each of the model's classes, by the dataset's class
    for index, detections in zip(sample, found, strict=True):
        if not len(detections):
            continue
        rows = split.objects(index)
        labels = torch.from_numpy(split.boxes[rows] * box_scale(images.sizes[index])).float()
        pairs = BoxPair(Box.from_xyxy(labels[:, None]), Box.from_xyxy(torch.from_numpy(detections[None, :, :4])))
        confidences = (pairs.iou.numpy() > MIN_IOU) * detections[:, 4]  # (labels, detections)
        theirs = detections[confidences.argmax(1), 5].astype(int).tolist()
        for their, ours, confidence in zip(theirs, split.classes[rows], confidences.max(1), strict=True):
            credit.setdefault(their, np.zeros(split.classes.max() + 1))[ours] += confidence / len(rows)
    return float(sum(by_class.max() for by_class in credit.values()) / len(sample))
