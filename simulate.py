"""Watch how box losses move boxes to their targets, with no dataset and no network.

python simulate.py --losses iou giou diou ciou eiou alpha_eiou --points 250
"""

import sys
from collections.abc import Sequence
from typing import Any

from utils.command import run_command, run_keywords
from utils.options.simulate import SimulateOptions


def _work(options: SimulateOptions) -> Any:
    from utils.simulation import simulate  # torch loads only once the options are known to be valid

    return simulate(options)


def run(**options: Any) -> Any:
    """Simulate from Python, with the flags as keywords: `run(losses=["ciou", "eiou:alpha=2"], points=250)`."""
    return run_keywords(SimulateOptions, _work, options)


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    return run_command(SimulateOptions, _work, arguments, program)


if __name__ == "__main__":
    sys.exit(main())
