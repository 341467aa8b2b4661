"""Output that nobody reads."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, command
from tests.training_support import as_flags, results, tiny_setup

TALK = """
import sys
from utils.command import run_command
from utils.console import say, warn
from utils.options.base import Options

def work(options):
    for _ in range(3):
        say("a message")
        warn("a warning")
    open(sys.argv[1], "w").close()

sys.exit(run_command(Options, work, [], None))
"""


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_a_run_outlives_the_reader_of_its_output(tmp_path, closed_pipe):
    flags = as_flags(tiny_setup(tmp_path, images=8) | {"project": tmp_path})
    ended = subprocess.run(command("train.py", *flags), stdout=closed_pipe, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 0, ended.stderr
    assert len(results(tmp_path / "exp")) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell and /dev/full")
@pytest.mark.parametrize("redirection", ["2>&1", ">&- 2>&-", ">/dev/full"])
def test_a_command_outlives_other_dead_ends(tmp_path, closed_pipe, redirection):
    words = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-c", TALK, tmp_path / "done"]
    assert subprocess.run(words, stdout=closed_pipe, cwd=ROOT).returncode == 0
    assert (tmp_path / "done").exists()
