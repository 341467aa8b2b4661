"""The options of compare.py."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from utils.options.base import Flag, OneOrMore, Text, flag_of
from utils.options.inference import NmsKind
from utils.options.train import AUTOMATIC_BATCH, RunSettings, TrainOptions

MAX_ARMS = 50
MAX_SEEDS = 1000
MAX_FOLDS = 20
DEFAULT_SEEDS = 5


class CompareOptions(RunSettings):
    """Train a baseline and changes to it with several seeds each, make the ablation table, and say what to use."""

    losses: Annotated[list[Text], OneOrMore, Flag(aliases=("--arms",), metavar="ARM")] = []
    """The arms, of which the first is the baseline. Each is a loss (eiou), or a hyp file in place of --hyp. After a
    colon it may change hyp keys, the model or the training, as in eiou:alpha=2,cfg=my.yaml,imgsz=480"""
    design: Annotated[Text, Flag(metavar="FILE")] = ""
    """In place of --losses, a YAML file that names changes and how to combine them, such as ablation.yaml"""
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] | None = None
    """Train each arm with the seeds 0 to N-1; by default 5, or 1 for each of --folds. With --minutes, the most seeds"""
    minutes: NonNegativeFloat | None = None
    """Add seeds until the study decides or this time is up, and drop the arms that are out"""
    margin: Annotated[float, Field(gt=0, le=100)] = 1
    """Arms that differ by less than this many points of mAP50-95 count as the same"""
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = None
    """Cross-validate on train and val together, so that the intervals cover the sampling of the images too"""
    score_on: Literal["val", "val+test"] | None = None
    """The images that decide; by default val. Adding test cuts noise, but then test no longer checks the choice"""
    nms: NmsKind | None = None
    """With which the runs are scored; by default vote, which averages close boxes and so cuts noise"""
    val_period: PositiveInt | None = None  # type: ignore[assignment]
    """Validate every N epochs, for the curves; by default the square root of --epochs"""
    device: Text = ""
    """cpu, or GPU numbers such as 0 or 0,1; by default the first GPU, or else the CPU"""
    jobs: Annotated[int, Field(ge=1, le=256)] | None = None
    """Runs side by side on each device; by default as many as the cores and the memory allow"""
    cluster: Annotated[Text, Flag(metavar="ADDRESS")] = ""
    """Send the runs to this Dask scheduler, whose workers share this machine's files"""
    project: Path = Path("runs/compare")
    """The folder for studies"""
    name: Text = "exp"
    """The study's folder in --project; a study that is there is continued"""

    not_offered: ClassVar[Mapping[str, str]] = {
        **TrainOptions.not_offered,
        "seed": "--seeds N trains each arm with the seeds 0 to N-1",
        "patience": "every run of a study trains for all its epochs",
        **dict.fromkeys(("resume", "exist_ok"), "the same command continues a study"),
        **dict.fromkeys(("check", "evolve"), "it belongs to train.py"),
    }

    @model_validator(mode="after")
    def _check_study(self) -> Self:
        if bool(self.losses) == bool(self.design):
            raise ValueError("Give either the arms, as in --losses ciou eiou, or a file, as in --design ablation.yaml")
        if self.folds and self.minutes is not None:
            raise ValueError("--minutes adds seeds, which cannot narrow what the folds leave open. Give --seeds")
        if self.folds and self.score_on == "val+test":
            raise ValueError("With --folds, each run is scored on its own fold. Leave out --score-on")
        if self.cluster and self.jobs:
            raise ValueError("With --cluster, each worker makes one run at a time. Leave out --jobs")
        if self.losses and not 2 <= len(self.losses) <= MAX_ARMS:
            raise ValueError(f"--losses takes 2 to {MAX_ARMS} arms, the baseline first, as in --losses ciou eiou")
        if self.batch_size == AUTOMATIC_BATCH:
            raise ValueError("All runs of a study need the same --batch-size, so give a number in place of -1")
        if self.sync_bn:
            raise ValueError("--sync-bn does nothing in a study, where each run has one device")
        return self

    def command_line(self) -> str:
        """The command that gives these options, quoted for a POSIX shell."""
        words = ["python", "compare.py"]
        always = ["data", "weights", "epochs"]
        first = [*always, "losses", "design", "seeds", "minutes"]
        for name, field in sorted(type(self).model_fields.items(), key=lambda item: item[0] not in first):
            value = getattr(self, name)
            if name not in always and value == field.default:
                continue
            if isinstance(value, bool):
                words.append(flag_of(name))
            elif isinstance(value, list):
                words += [flag_of(name), *map(str, value)]
            elif str(value).startswith("-"):  # or it would be read as a flag
                words.append(f"{flag_of(name)}={value}")
            else:
                words += [flag_of(name), str(value)]
        return shlex.join(words)
