"""The options of train.py."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from utils.files import user_path
from utils.metrics import loss_names
from utils.options.base import IMGSZ_FLAG, Flag, Fraction, OneOrMore, Options, Side, Text
from utils.options.inference import TileSide

LATEST_RUN = "latest"
AUTOMATIC_BATCH = -1
PATH_OPTIONS = {"weights", "cfg", "data", "hyp", "project", "name"}  # options that hold paths


class RunSettings(Options):
    """What train.py and compare.py both take."""

    weights: Text = "yolov5s.pt"
    """Starting weights: a file, a stock name, or '' to start from scratch"""
    cfg: Text = ""
    """Model YAML; by default the architecture inside the weights"""
    data: Text = "coco128.yaml"
    """Dataset YAML"""
    hyp: Text = "hyp.auto.yaml"
    """Hyperparameter YAML, which picks the box loss; hyp.scratch-low.yaml has v6.1's recipe"""
    set: Annotated[list[str], OneOrMore, Flag(metavar="KEY=VALUE")] = Field(
        default=[],
        description="Override hyp keys, as in --set iou_type=eiou alpha=2. "
        f"iou_type is [alpha_][focal_]BASE, with one of the bases {', '.join(loss_names())}",
    )
    epochs: PositiveInt = 300
    """Passes over the training images"""
    batch_size: int = 16
    """Images in a batch, over all GPUs; -1 picks the largest that fits a GPU"""
    imgsz: Annotated[Side, IMGSZ_FLAG] = 640
    """Long side of the images, in pixels"""
    tile: TileSide | None = None
    """Train on overlapping tiles of this many pixels, each fitted within --imgsz, for small objects in large images"""
    rect: bool = False
    """Batch images of like proportions on the smallest canvas, without mosaic"""
    multi_scale: bool = False
    """Vary each batch's size between half and one and a half times --imgsz"""
    close_mosaic: NonNegativeInt | None = None
    """Train the last N epochs without mosaic, mixup and copy-paste; by default the recipe decides"""
    image_weights: bool = False
    """Draw images more often where their classes are rare or score badly"""
    single_cls: bool = False
    """Treat all classes as one"""
    label_smoothing: Fraction | None = None
    """Label smoothing; by default the hyp's"""
    label_noise: Annotated[float, Field(ge=0, lt=1)] = 0
    """Shift and scale each training box, once and in memory, by up to this share of its size"""
    optimizer: Literal["Muon", "SGD", "Adam", "AdamW"] | None = None
    """Muon is the automatic recipe's, and the others choose v6.1's recipe; by default the hyp decides"""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """In which the layers train; auto is bf16 where the hardware has it, and else fp16 on a GPU and fp32 on a CPU"""
    cos_lr: bool = False
    """Lower the learning rate along a half cosine instead of a line"""
    freeze: Annotated[list[NonNegativeInt], OneOrMore] = [0]
    """Freeze the first N layers or, given several numbers, those layers"""
    noautoanchor: bool = False
    """Keep the anchors even where they fit the labels badly"""
    noval: bool = False
    """Validate the last epoch only"""
    val_period: PositiveInt = 1
    """Validate every N epochs, and the last"""
    nosave: bool = False
    """Write checkpoints after the last epoch only"""
    save_period: int = -1
    """Also keep the weights of every Nth epoch"""
    noplots: bool = False
    """Draw no pictures"""
    tensorboard: bool = False
    """Log each epoch's results for TensorBoard"""
    mlflow: bool = False
    """Log the settings and each epoch's results to MLflow"""
    wandb: bool = False
    """Log the settings and each epoch's results to Weights & Biases"""
    skip_bad: bool = False
    """Go on without faulty images, and list them in the run folder"""
    cache: Annotated[Literal["ram", "disk", "none"] | None, Flag(bare="ram")] = None
    """Where to keep decoded images; by default in memory up to 1 GB, and beyond in a temporary file if that pays"""
    device: Text = ""
    """cpu, or GPU numbers such as 0 or 0,1; by default the first GPU, or else the CPU"""
    workers: NonNegativeInt = 8
    """The most workers that load images, for each GPU; results do not depend on it"""
    sync_bn: bool = False
    """Share batch-norm statistics among GPUs"""
    compile: bool = False
    """Compile the network with torch.compile, for long runs on a GPU"""
    project: Path = Path("runs/train")
    """The folder for runs"""
    name: Text = "exp"
    """The run's folder in --project, numbered where it exists"""

    def with_absolute_paths(self) -> Self:
        """So that stored options hold from any working directory. Stock and bundled names stay as they are."""
        paths = {name: user_path(getattr(self, name)) for name in ("weights", "cfg", "data", "hyp")}
        return self.model_copy(update={name: str(path.absolute()) for name, path in paths.items() if path.is_file()})

    @field_validator("cache", mode="before")
    @classmethod
    def _cache_as_switch(cls, value: Any) -> Any:
        return {True: "ram", False: "none"}[value] if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.weights and not self.cfg:
            raise ValueError("Training from scratch needs an architecture, such as --cfg yolov5n.yaml")
        if self.batch_size < 1 and self.batch_size != AUTOMATIC_BATCH:
            raise ValueError("--batch-size is a positive number, or -1 to pick one")
        return self


class TrainOptions(RunSettings):
    """Train a detector with the box loss that the hyp names."""

    exist_ok: bool = False
    """Reuse the run's folder, replacing its results"""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seed of the initial weights, the sample order and the augmentation"""
    patience: NonNegativeInt | None = None
    """Stop after N epochs without a better result; 0 never does. By default 0, or 100 in v6.1's recipe"""
    resume: Annotated[Text, Flag(bare=LATEST_RUN)] = ""
    """Continue from this last.pt or run folder; alone, from the latest run in --project"""
    check: bool = False
    """Read and describe the dataset, and stop"""
    evolve: Annotated[PositiveInt | None, Flag(bare="300")] = None
    """Search the hyp, box loss included, in N trials; 300 where N is left out"""

    not_offered: ClassVar[Mapping[str, str]] = {
        "quad": "use a larger --imgsz or --multi-scale",
        "adam": "use --optimizer Adam",
        "notest": "use --noval",
        "linear_lr": "the linear schedule is the default, and --cos-lr changes it",
        "bucket": "copy the run folder with your storage's own tools",
        "local_rank": "start several processes with torchrun, which sets LOCAL_RANK",
        **dict.fromkeys(
            ("entity", "upload_dataset", "bbox_interval", "artifact_alias"),
            "--wandb logs settings and results only, and WANDB_ENTITY names the team; see docs/tracking.md",
        ),
    }

    def as_dict(self) -> dict[str, Any]:
        """What opt.yaml holds."""
        return self.model_dump(mode="json", exclude={"resume", "check"})

    def without_paths(self) -> dict[str, Any]:
        """What may leave the machine, in best.pt or for a tracker."""
        return {name: value for name, value in self.as_dict().items() if name not in PATH_OPTIONS}

    @field_validator("resume", mode="before")
    @classmethod
    def _resume_as_switch(cls, value: Any) -> Any:
        return {True: LATEST_RUN, False: ""}[value] if isinstance(value, bool) else value
