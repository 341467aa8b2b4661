"""The options of val.py."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from utils.options.base import IMGSZ_FLAG, Fraction, OneOrMore, Options, Side, Text
from utils.options.inference import NmsKind, TileSide


class ValOptions(Options):
    """Score a detector on a dataset, by COCO's rule."""

    data: Text = "coco128.yaml"
    """Dataset YAML"""
    weights: Annotated[list[Text], OneOrMore, Field(min_length=1)] = ["yolov5s.pt"]
    """A checkpoint, a stock name or an exported model; several are an ensemble, but speed and study take each alone"""
    batch_size: PositiveInt = 32
    """The most images in a batch; results do not depend on it"""
    imgsz: Annotated[Side | None, IMGSZ_FLAG] = None
    """Long side of the images, in pixels; by default the size that the weights were trained at, or else 640"""
    tile: TileSide | None = None
    """Also look at large images in overlapping tiles of this many pixels; by default as in training, and 0 is off"""
    conf_thres: Fraction | None = None
    """Keep detections above this confidence; by default 0.001, or 0.25 for --task speed"""
    iou_thres: Fraction | None = None
    """NMS drops a box that overlaps a better one by more than this; by default 0.6, or 0.45 for --task speed"""
    nms: NmsKind = "iou"
    """diou spares boxes whose centres lie apart; vote averages close boxes; soft lowers an overlapped box's score"""
    max_det: PositiveInt | None = None
    """The most detections in an image or a tile; by default 300, or more where an image has more labels"""
    min_precision: Annotated[float, Field(gt=0, le=1)] | None = None
    """Advise each class's threshold for this precision, instead of for its best F1"""
    task: Literal["train", "val", "test", "speed", "study"] = "val"
    """The split to score; speed times the val split at detection's thresholds, and study scores it at eleven sizes"""
    single_cls: bool = False
    """Treat all classes as one, in the labels and the detections"""
    augment: bool = False
    """Also look at two smaller copies of each image, one mirrored"""
    verbose: bool = False
    """Print each class's row, also with 50 classes or more"""
    save_txt: bool = False
    """Write labels/NAME.txt in label format"""
    save_conf: bool = False
    """Write labels/NAME.txt with the confidence after each row"""
    save_json: bool = False
    """Write WEIGHTS_predictions.json in COCO's result format, with the dataset's own ids"""
    noplots: bool = False
    """Draw no pictures"""
    map_only: bool = False
    """Skip the pass that runs as detect.py does, and so the advised threshold and the pictures; nearly twice as fast"""
    skip_bad: bool = False
    """Go on without faulty images, and list them in the run folder"""
    device: Text = ""
    """cpu, or a GPU number such as 0; by default the first GPU, or else the CPU"""
    workers: NonNegativeInt = 8
    """The most threads that read images; results do not depend on it"""
    half: bool = False
    """Run the network in float16, on a GPU"""
    dnn: bool = False
    """Run ONNX weights with OpenCV instead of ONNX Runtime"""
    project: Path = Path("runs/val")
    """The folder for runs"""
    name: Text = "exp"
    """The run's folder in --project, numbered where it exists"""
    exist_ok: bool = False
    """Reuse the run's folder, replacing its results"""

    not_offered: ClassVar[Mapping[str, str]] = {
        "save_hybrid": "it counts the labels as detections, which inflates mAP. Use --save-txt for the detections"
    }

    @property
    def is_series(self) -> bool:
        """Whether the task makes several passes, and leaves one table of them."""
        return self.task in ("speed", "study")

    @model_validator(mode="before")
    @classmethod
    def _plots_keyword(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """v6.1's `run()` takes `plots=False`."""
        others = {key: value for key, value in values.items() if key != "plots"}
        return others if values.get("plots", True) else others | {"noplots": True}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.is_series and (self.save_txt or self.save_conf or self.save_json):
            raise ValueError(f"--task {self.task} keeps no detections. Use --task val with the --save flags")
        if self.min_precision and (self.is_series or self.map_only):
            raise ValueError("--min-precision advises thresholds, which --map-only and the tasks speed and study skip")
        if self.task == "study" and self.imgsz:
            raise ValueError("--task study goes through its own sizes, so it takes no --imgsz")
        return self
