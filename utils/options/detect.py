"""The options of detect.py."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from utils.options.base import IMGSZ_FLAG, Fraction, OneOrMore, Options, Text
from utils.options.inference import NmsKind, Sides, TileSide


class DetectOptions(Options):
    """Find objects in images, videos and streams."""

    weights: Annotated[list[Text], OneOrMore, Field(min_length=1)] = ["yolov5s.pt"]
    """A checkpoint, a stock name or an exported model; several are an ensemble"""
    source: Annotated[list[Text], OneOrMore, Field(min_length=1)]
    """Images, videos, folders, globs, URLs, camera numbers, or a .txt file that lists such sources"""
    data: Text = ""
    """Dataset YAML whose class names and numbers replace the model's own; classes are matched by name"""
    imgsz: Annotated[Sides | None, IMGSZ_FLAG] = None
    """The size that images are fitted within: one number, or height and width; by default the training size, or 640"""
    tile: TileSide | None = None
    """Also look at large images in overlapping tiles of this many pixels; by default as in training, and 0 is off"""
    conf_thres: Fraction = 0.25
    """Keep detections above this confidence"""
    thresholds: Text = ""
    """A thresholds.yaml from val.py or training, with a confidence for each class; other classes keep --conf-thres"""
    iou_thres: Fraction = 0.45
    """NMS drops a box that overlaps a better one by more than this"""
    nms: NmsKind = "iou"
    """diou spares boxes whose centres lie apart; vote averages close boxes; soft lowers an overlapped box's score"""
    max_det: PositiveInt = 1000
    """The most detections in an image, or in each of its tiles"""
    classes: Annotated[list[NonNegativeInt], OneOrMore] | None = None
    """Keep only these class numbers, as in --classes 0 2 3"""
    agnostic_nms: bool = False
    """Let boxes of different classes suppress each other"""
    augment: bool = False
    """Also look at two smaller copies of each image, one mirrored"""
    vid_stride: PositiveInt = 1
    """Take every Nth frame of videos and streams"""
    save_txt: bool = False
    """Write labels/NAME.txt in label format"""
    save_conf: bool = False
    """Write labels/NAME.txt with the confidence after each row"""
    save_json: bool = False
    """Write predictions.json, with boxes in pixels"""
    save_csv: bool = False
    """Write predictions.csv, with boxes in pixels"""
    save_crop: bool = False
    """Write each detection's pixels to crops/CLASS/"""
    nosave: bool = False
    """Write no pictures or videos"""
    view_img: bool = False
    """Show the results in a window; closing it ends the run"""
    visualize: bool = False
    """Write each layer's feature maps to features/NAME/"""
    line_thickness: Annotated[int, Field(ge=1, le=100)] = 3
    """Of the drawn boxes, in pixels; captions grow with it"""
    hide_labels: bool = False
    """Draw boxes without captions"""
    hide_conf: bool = False
    """Leave the confidence out of captions"""
    device: Text = ""
    """cpu, or a GPU number such as 0; by default the first GPU, or else the CPU"""
    half: bool = False
    """Run the network in float16, on a GPU"""
    dnn: bool = False
    """Run ONNX weights with OpenCV instead of ONNX Runtime"""
    project: Path = Path("runs/detect")
    """The folder for runs"""
    name: Text = "exp"
    """The run's folder in --project, numbered where it exists"""
    exist_ok: bool = False
    """Reuse the run's folder, replacing its results for these sources"""

    not_offered: ClassVar[Mapping[str, str]] = {
        "update": "detection never rewrites weights, and best.pt holds no optimizer state to strip"
    }
