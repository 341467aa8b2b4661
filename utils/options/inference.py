"""What the options of val.py, detect.py and the Python API share."""

from typing import Literal

NmsKind = Literal["iou", "diou", "vote", "soft"]
DEFAULT_IMGSZ = 640  # for weights that do not record the size that they were trained at
