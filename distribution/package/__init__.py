"""A YOLOv5 v6.1-compatible trainer in which every run picks its box loss from YAML."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`yolov5_iou.load`, imported on first use so that the command line starts without torch."""
    if name == "load":
        from yolov5_iou.utils.detection.api import load

        return load
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
