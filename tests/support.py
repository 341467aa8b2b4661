"""What several test files need."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"


def command(script, *arguments):
    return [sys.executable, str(ROOT / script), *map(str, arguments)]


def run_script(script, *arguments, status=0, **settings):
    """Run an entry point as a user does. It must end with `status`, and without a traceback."""
    result = subprocess.run(command(script, *arguments), capture_output=True, text=True, timeout=900, **settings)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result
