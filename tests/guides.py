"""Following a guide in docs/ as a reader does."""

import re
import shlex
import tomllib

from tests.support import ROOT, run_script


def follow_guide(page, folder, tiny):
    """Go through the page's code blocks in `folder`, and return the last output of each script.

    A block whose first line is `# NAME` is saved as that file. Each command of an `sh` block is run, followed by the
    flags that `tiny` has for its script, which replace the guide's own.
    """
    outputs = {}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S):
        if language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                program, script, *arguments = shlex.split(line, comments=True)
                if (program, script) == ("pip", "install"):
                    _assert_extras_exist(*arguments)
                    continue
                assert program == "python", line
                file = folder / script if (folder / script).exists() else ROOT / script
                outputs[script] = run_script(file, *arguments, *tiny.get(script, []), cwd=folder).stdout
        elif name := re.match(r"# (\S+)\n", block):
            (folder / name[1]).write_text(block, "utf-8")
    return outputs


def _assert_extras_exist(requirement):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert set(re.fullmatch(r"\.\[(.+)\]", requirement)[1].split(",")) <= set(extras)
