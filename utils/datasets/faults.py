"""Gathering what is wrong with a dataset, so that one message lists it all."""

from dataclasses import dataclass, field
from pathlib import Path

from utils.errors import UserError
from utils.wording import counted, listed


class MissingError(UserError):
    """A split's folder, images or labels are missing. A command goes on if that split is optional."""


@dataclass
class Faults:
    """Lines of `path:line: what is wrong`."""

    of_images: list[str] = field(default_factory=list)  # each keeps one image out; --skip-bad accepts that
    fatal: list[str] = field(default_factory=list)

    def raise_or_skip(self, description: Path, skip_bad: bool) -> list[str]:
        """Raise, unless every fault may be skipped; then return them. A file that splits share is named once."""
        faults = list(dict.fromkeys(self.fatal + self.of_images))
        if self.fatal or (faults and not skip_bad):
            advice = "" if self.fatal else "\nFix the files, or pass --skip-bad to go on without those images."
            raise UserError(f"{description} has {counted(len(faults), 'fault')}:\n{listed(faults)}{advice}")
        return faults
