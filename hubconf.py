"""Models for torch.hub.

model = torch.hub.load("path/to/clone", "custom", path="best.pt", source="local")
model("photo.jpg").pandas().xyxy[0]
"""

from utils.inference.hub import custom, stock  # noqa: F401

dependencies = ["torch", "cv2", "PIL", "pydantic", "yaml"]

yolov5n = stock("yolov5n")
yolov5s = stock("yolov5s")
yolov5m = stock("yolov5m")
yolov5l = stock("yolov5l")
yolov5x = stock("yolov5x")
yolov5n6 = stock("yolov5n6")
yolov5s6 = stock("yolov5s6")
yolov5m6 = stock("yolov5m6")
yolov5l6 = stock("yolov5l6")
yolov5x6 = stock("yolov5x6")

del stock  # torch.hub.list shows every public callable
