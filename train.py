"""Train a detector, with the box loss chosen in YAML.

python train.py --data coco128.yaml --weights yolov5n.pt --hyp hyp/hyp.eiou.yaml --img 640 --batch 16 --epochs 3
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

from utils.command import run_command, run_keywords
from utils.errors import require_extra
from utils.options.train import TrainOptions


def _work(options: TrainOptions) -> Any:
    if options.evolve and not options.check:
        require_extra("evolve", "optuna")
        from utils.training.evolve import evolve

        return evolve(options)
    from utils.training.workflow import check, train  # torch loads only once the options are known to be valid

    return check(options) if options.check else train(options)


def _device_names(options: TrainOptions) -> str:
    if not options.resume or "device" in options.model_fields_set:
        return options.device
    from utils.training.resume import find_run

    return find_run(options).options.device


def _work_on_each_device(options: TrainOptions) -> None:
    """`--device 0,1` starts this command again for each device."""
    may_start_ranks = "WORLD_SIZE" not in os.environ and not (options.check or options.evolve)
    if may_start_ranks and "," in (devices := _device_names(options)):
        from utils.training.ranks import start_ranks

        start_ranks(devices, [sys.executable, *sys.orig_argv[1:]])
    else:
        _work(options)


def run(**options: Any) -> Any:
    """Train from Python, with the flags as keywords: `run(data="coco128.yaml", imgsz=320, weights="yolov5n.pt")`."""
    return run_keywords(TrainOptions, _work, options)


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    return run_command(TrainOptions, _work_on_each_device, arguments, program)


if __name__ == "__main__":
    sys.exit(main())
