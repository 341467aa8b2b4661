"""Models for torch.hub.

model = torch.hub.load("path/to/clone", "custom", path="best.pt", source="local")
model("photo.jpg").pandas().xyxy[0]
"""

import importlib.machinery
import importlib.util
import pathlib
import sys
import types
import zlib

dependencies = ["torch", "cv2", "PIL", "pydantic", "yaml"]


def _entry_points() -> types.ModuleType:
    """Import this clone as a package of its own, so that `utils` and `models` stay the caller's."""
    clone = pathlib.Path(__file__).resolve().parent
    name = f"yolov5_iou_{zlib.crc32(bytes(clone)):08x}"  # two clones may differ in their blocks
    if name not in sys.modules:
        package = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        package.__path__.append(str(clone / "distribution" / "package"))
        sys.modules[name] = package
        importlib.import_module(f"{name}.prefixing").serve(str(clone), package.__path__)
    return importlib.import_module(f"{name}.utils.detection.hub")


_hub = _entry_points()  # torch.hub.list shows every public callable

custom = _hub.custom
yolov5n = _hub.stock("yolov5n")
yolov5s = _hub.stock("yolov5s")
yolov5m = _hub.stock("yolov5m")
yolov5l = _hub.stock("yolov5l")
yolov5x = _hub.stock("yolov5x")
yolov5n6 = _hub.stock("yolov5n6")
yolov5s6 = _hub.stock("yolov5s6")
yolov5m6 = _hub.stock("yolov5m6")
yolov5l6 = _hub.stock("yolov5l6")
yolov5x6 = _hub.stock("yolov5x6")
