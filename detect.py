"""Find objects in images, videos and streams.

python detect.py --weights runs/train/exp/weights/best.pt --source photos/
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

from utils.command import run_command, run_keywords
from utils.options.detect import DetectOptions


def _work(options: DetectOptions) -> Any:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # FFmpeg's own messages quote URLs, passwords included
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")  # its warning about a source says less than our error
    from utils.detection.workflow import detect  # torch loads only once the options are known to be valid

    return detect(options)


def run(**options: Any) -> Any:
    """Detect from Python, with the flags as keywords: `run(weights="yolov5n.pt", source="photos")`.

    Returns the run's folder.
    """
    return run_keywords(DetectOptions, _work, options)


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    return run_command(DetectOptions, _work, arguments, program)


if __name__ == "__main__":
    sys.exit(main())
