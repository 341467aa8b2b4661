"""Stages the clone as one package, `yolov5_iou`, so that an installed copy claims neither `models` nor `utils`."""

import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SHIPPED = "*.py", "models/**/*", "utils/**/*", "hyp/*", "designs/*", "data/*.yaml"
SUFFIXES = ".py", ".yaml", ".html"
ENTRY_POINTS = "train", "val", "detect", "export", "compare", "simulate"


class StagePackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, self.stage = Path(self.root), Path(tempfile.mkdtemp())
        package = root / "distribution" / "package"
        for file in package.glob("*.py"):
            shutil.copy(file, self.stage)
        if version == "editable":
            with (self.stage / "__init__.py").open("a", encoding="utf-8") as file_end:
                file_end.write(f"\nfrom yolov5_iou.prefixing import serve\n\nserve({str(root)!a}, __path__)\n")
            build_data["force_include_editable"] = {str(self.stage): "yolov5_iou"}
            return

        prefix_imports = runpy.run_path(str(package / "prefixing.py"))["prefix_imports"]
        (self.stage / "prefixing.py").unlink()
        files = [file for pattern in SHIPPED for file in root.glob(pattern) if file.suffix in SUFFIXES]
        for file in files:
            if file.parent != root or file.stem in ENTRY_POINTS:  # a user's own scripts may lie in the clone
                staged, content = self.stage / file.relative_to(root), file.read_bytes()
                staged.parent.mkdir(parents=True, exist_ok=True)
                staged.write_bytes(prefix_imports(content) if file.suffix == ".py" else content)
        build_data["force_include"] = {str(self.stage): "yolov5_iou"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.stage)
