"""Find out which box loss is best on a dataset, or that the seeds cannot tell.

python compare.py --data my.yaml --weights yolov5n.pt --epochs 30 --losses ciou eiou focal_eiou eiou:alpha=2 --seeds 3
"""

import sys
from collections.abc import Sequence
from typing import Any

from utils.command import run_command, run_keywords
from utils.options.compare import CompareOptions


def _work(options: CompareOptions) -> Any:
    from utils.study.workflow import compare  # torch loads only once the options are known to be valid

    return compare(options)


def run(**options: Any) -> Any:
    """Compare from Python, with the flags as keywords: `run(data="my.yaml", losses=["ciou", "eiou"], seeds=3)`."""
    return run_keywords(CompareOptions, _work, options)


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    return run_command(CompareOptions, _work, arguments, program)


if __name__ == "__main__":
    sys.exit(main())
