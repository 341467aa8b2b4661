"""The docs keep up with the options, and their links lead somewhere."""

import re

import pytest

from tests.support import ROOT
from utils.options.base import flag_of
from utils.options.compare import CompareOptions
from utils.options.detect import DetectOptions
from utils.options.export import ExportOptions
from utils.options.simulate import SimulateOptions
from utils.options.train import TrainOptions
from utils.options.val import ValOptions

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def flags_on(*pages):
    return {flag for page in pages for flag in re.findall(r"--[\w-]+", (ROOT / "docs" / page).read_text("utf-8"))}


@pytest.mark.parametrize(
    ("options", "page"),
    [
        (TrainOptions, "training.md"),
        (ValOptions, "validation.md"),
        (DetectOptions, "detection.md"),
        (ExportOptions, "export.md"),
        (CompareOptions, "comparing.md"),
        (SimulateOptions, "simulation.md"),
    ],
)
def test_every_flag_is_documented(options, page):
    assert set(map(flag_of, options.model_fields)) <= flags_on(page, "options.md")


@pytest.mark.parametrize("options", [TrainOptions, ValOptions, DetectOptions, ExportOptions])
def test_every_refused_flag_is_listed(options):
    assert set(map(flag_of, options.not_offered)) <= {flag.replace("_", "-") for flag in flags_on("differences.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
