"""The `yolov5-iou` command."""

import argparse
import sys
from importlib import import_module
from importlib.metadata import version

COMMANDS = {
    "train": "train a detector",
    "val": "score weights on a dataset",
    "detect": "find objects in images, videos and streams",
    "export": "write ONNX, OpenVINO, NCNN and other formats",
    "compare": "compare losses, blocks or settings, and make the ablation table",
    "simulate": "watch box losses at work, without a dataset",
    "summary": "print a model's layers, parameters and GFLOPs",
}


def main() -> int:
    parser = argparse.ArgumentParser("yolov5-iou", epilog="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=version("yolov5-iou"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(sys.argv[1:2]).command
    module = "models.summary" if command == "summary" else command
    return import_module(f"yolov5_iou.{module}").main(sys.argv[2:], f"yolov5-iou {command}")


if __name__ == "__main__":
    sys.exit(main())
