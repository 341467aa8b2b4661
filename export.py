"""Export weights for deployment.

python export.py --weights runs/train/exp/weights/best.pt --include onnx torchscript openvino
"""

import sys
from collections.abc import Sequence
from typing import Any

from utils.command import run_command, run_keywords
from utils.options.export import ExportOptions


def _work(options: ExportOptions) -> list[str]:
    from utils.exporting.workflow import export  # torch loads only once the options are known to be valid

    return [str(path) for path in export(options)]


def run(**options: Any) -> list[str]:
    """Export from Python, with the flags as keywords: `run(weights="best.pt", include="onnx")`. Returns the paths."""
    return run_keywords(ExportOptions, _work, options)


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    return run_command(ExportOptions, _work, arguments, program)


if __name__ == "__main__":
    sys.exit(main())
