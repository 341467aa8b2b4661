"""What was run, as plain data for the reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ArmFacts:
    label: str
    description: str  # its loss, and whatever else sets it apart from the baseline
    changes: frozenset[str]  # those of the design that it has
    first_seed: int
    parameters: int
    flops: int  # for one image
    latency: float  # seconds for one image
    pretrained_share: float  # of its learned values


@dataclass(frozen=True)
class Context:
    title: str
    settings: dict[str, str]
    arms: list[ArmFacts]  # the baseline first
    changes: list[str]  # the names in a design file
    split: str  # that decides
    scoring: str  # how, as in "on val (87 images), with box voting"
    latency_device: str
    classes: list[tuple[str, int]]  # each one's name, and its count of labels in the images that decide
    notes: list[str]  # what a reader must know before trusting the verdict
    command: str
