"""The options of export.py."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from utils.options.base import IMGSZ_FLAG, Flag, Fraction, OneOrMore, Options, Text, flag_of
from utils.options.inference import Sides

Format = Literal["onnx", "torchscript", "openvino", "ncnn", "tflite", "yolov5"]

MAX_BATCH_SIZE = 4096
DEFAULT_OPSET = 12
INT8_OPSET = 13  # the first with a scale for each channel

_VIA_ONNX = "export ONNX, and convert that with its maker's tools; see docs/export.md"
_OTHER_FORMATS = ("engine", "coreml", "saved_model", "pb", "edgetpu", "tfjs")
_MOBILE_FORMATS = ("ncnn", "tflite")
_NMS_OPTIONS = ("conf_thres", "iou_thres", "max_det", "agnostic_nms")


class ExportOptions(Options):
    """Export weights, and check each export against them."""

    weights: Annotated[list[Text], OneOrMore, Field(min_length=1)] = ["yolov5s.pt"]
    """Checkpoints or stock names; each is exported by itself"""
    include: Annotated[list[Format], OneOrMore, Field(min_length=1), Flag(metavar="FORMAT")] = ["torchscript", "onnx"]
    """Any of onnx, torchscript, openvino, ncnn, tflite, and yolov5: a .pt file that YOLOv5 itself opens"""
    data: Text = ""
    """Dataset YAML whose class names replace the model's own; int8, ncnn and tflite are scored on its val images"""
    skip_bad: bool = False
    """Calibrate and score without the faulty images of --data"""
    imgsz: Annotated[Sides | None, IMGSZ_FLAG] = None
    """The input's size in pixels: one number, or height and width; by default the training size, or 640"""
    batch_size: Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)] = 1
    """Images in the input"""
    dynamic: bool = False
    """Take any batch size and any image size"""
    half: bool = False
    """Store the weights in float16; ONNX and TorchScript then also take and give float16"""
    int8: bool = False
    """For ONNX and OpenVINO: compute convolutions in 8 bits, calibrated on the training images of --data"""
    opset: Annotated[int, Field(ge=11, le=20)] | None = None
    """The ONNX operator set; by default 12, or 13 with --int8"""
    nms: bool = False
    """End the ONNX graph with NMS, so that it gives rows of image, xyxy, confidence and class"""
    conf_thres: Fraction = 0.25
    """With --nms, keep detections above this confidence"""
    iou_thres: Fraction = 0.45
    """With --nms, drop a box that overlaps a better one by more than this"""
    max_det: Annotated[PositiveInt, Field(le=10**9), Flag(aliases=("--topk-all",))] = 1000
    """With --nms, the most detections in an image"""
    agnostic_nms: bool = False
    """With --nms, let boxes of different classes suppress each other"""
    device: Text = "cpu"
    """Where the exports are checked: cpu, or a GPU number such as 0"""
    output: Path | None = None
    """The folder for the exports; by default that of the weights, or for a stock name the working folder"""

    not_offered: ClassVar[Mapping[str, str]] = {
        "simplify": "the runtimes simplify a graph as they load it",
        "inplace": "no export changes a tensor in place",
        "train": "exports are for inference, and give decoded boxes",
        "topk_per_class": "--max-det limits an image's detections",
        "optimize": "PyTorch has retired its mobile optimizer",
        **dict.fromkeys(("workspace", "verbose"), _VIA_ONNX),
    }

    @field_validator("include")
    @classmethod
    def _once_each(cls, formats: list[Format]) -> list[Format]:
        return list(dict.fromkeys(formats))

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_formats(cls, values: dict[str, Any]) -> dict[str, Any]:
        asked = values.get("include")
        for name in _OTHER_FORMATS:
            if name in (asked if isinstance(asked, list | tuple) else [asked]):
                raise ValueError(f"--include {name} is not offered: {_VIA_ONNX}")
        return values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.nms and self.include != ["onnx"]:
            raise ValueError("--nms is for ONNX only. Give --include onnx")
        for name in _NMS_OPTIONS:
            if not self.nms and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{flag_of(name)} has an effect only with --nms")
        return self

    @model_validator(mode="after")
    def _check_int8(self) -> Self:
        if not self.int8:
            return self
        if not {"onnx", "openvino"}.issuperset(self.include):
            raise ValueError("--int8 is for ONNX and OpenVINO only. Give --include onnx or --include openvino")
        if not self.data:
            raise ValueError("--int8 needs --data: it is calibrated on the training images, and scored on val")
        if self.half:
            raise ValueError("Give --int8 or --half, not both")
        if self.opset and self.opset < INT8_OPSET:
            raise ValueError(f"--int8 needs --opset {INT8_OPSET} or later")
        return self

    @model_validator(mode="after")
    def _check_mobile(self) -> Self:
        if self.dynamic and set(_MOBILE_FORMATS).intersection(self.include):
            raise ValueError("ncnn and tflite take one input size. Export them without --dynamic")
        if self.batch_size > 1 and "ncnn" in self.include:
            raise ValueError("ncnn takes one image at a time. Export it without --batch-size")
        if self.half and "tflite" in self.include:
            raise ValueError("tflite is written in float32 only. Export it without --half")
        return self

    def is_scored(self, kind: Format) -> bool:
        """Whether --data also scores this format on val."""
        return self.int8 or kind in _MOBILE_FORMATS
