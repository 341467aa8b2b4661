"""Find out which loss, block or setting is best on a dataset, and make the ablation table that shows it.

python compare.py --data my.yaml --weights yolov5n.pt --epochs 30 --losses ciou eiou focal_eiou eiou:alpha=2 --seeds 3
python compare.py --data my.yaml --weights yolov5n.pt --epochs 30 --design ablation.yaml --minutes 120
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
    """Compare from Python, with the flags as keywords: `run(data="my.yaml", losses=["ciou", "eiou"], seeds=3)`.

    Here a device makes one run at a time unless `jobs` is given, since more processes import the calling script again.
    """
    return run_keywords(CompareOptions, _work, options if options.get("cluster") else {"jobs": 1} | options)


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    return run_command(CompareOptions, _work, arguments, program)


if __name__ == "__main__":
    sys.exit(main())
