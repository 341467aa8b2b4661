"""Score a detector on a dataset, by COCO's rule.

python val.py --data coco128.yaml --weights runs/train/exp/weights/best.pt
"""

import sys
from collections.abc import Sequence
from typing import Any

from utils.command import run_command, run_keywords
from utils.options.val import ValOptions


def _work(options: ValOptions) -> Any:
    from utils.evaluation.workflow import validate  # NumPy loads only once the options are known to be valid

    return validate(options)


def run(**options: Any) -> Any:
    """Validate from Python, with the flags as keywords: `run(data="coco128.yaml", weights="yolov5n.pt")`.

    Returns ((P, R, mAP50, mAP50-95, three losses), mAP50-95 by class, milliseconds an image for preparation, inference
    and NMS). The tasks speed and study return a list of those.
    """
    return run_keywords(ValOptions, _work, options)


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    return run_command(ValOptions, _work, arguments, program)


if __name__ == "__main__":
    sys.exit(main())
