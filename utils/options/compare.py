"""The options of compare.py."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from utils.options.base import Flag, OneOrMore, Text, flag_of
from utils.options.train import AUTOMATIC_BATCH, RunSettings, TrainOptions

MAX_ARMS = 50
MAX_SEEDS = 1000


class CompareOptions(RunSettings):
    """Train several box losses with several seeds each, and say which differ by more than chance."""

    losses: Annotated[list[Text], OneOrMore, Flag(metavar="ARM")]
    """The arms, of which the first is the baseline. Each is a loss (eiou), a loss with hyp overrides
    (eiou:alpha=2,box=0.1), or a hyp file that takes the place of --hyp"""
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] = 5
    """Train each arm with the seeds 0 to N-1"""
    device: Text = ""
    """cpu, or GPU numbers such as 0 or 0,1; each device trains one run at a time"""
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
        if not 2 <= len(self.losses) <= MAX_ARMS:
            raise ValueError(f"--losses takes 2 to {MAX_ARMS} arms, the baseline first, as in --losses ciou eiou")
        if self.batch_size == AUTOMATIC_BATCH:
            raise ValueError("All runs of a study need the same --batch-size, so give a number in place of -1")
        if self.sync_bn:
            raise ValueError("--sync-bn does nothing in a study, where each run has one device")
        return self

    def command_line(self) -> str:
        """The command that gives these options, quoted for a POSIX shell."""
        words = ["python", "compare.py"]
        always = ["data", "weights", "epochs", "losses", "seeds"]
        for name, field in sorted(type(self).model_fields.items(), key=lambda item: item[0] not in always):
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
