"""A list of checkboxes in a report, and the command that is built from the checked ones."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ID_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")  # needs no escaping for a shell or for Hydra
PLACEHOLDER = "ID,..."


@dataclass
class Checklist:
    """Checkboxes whose ids become the list value of one override, as in `ignore=[F1,F3]`. None is checked initially."""

    labels: Mapping[str, str]  # the text of each checkbox, by id
    arguments: Sequence[str]  # the unquoted words of the command, without that override
    key: str  # the override's key
    prompt: str = "Tick at least one box to get the command."  # displayed while none is checked

    def __post_init__(self) -> None:
        for name in (self.key, *self.labels):
            if not ID_PATTERN.fullmatch(name):
                raise ValueError(f"A checklist's key and ids must match {ID_PATTERN.pattern}, but one is {name!r}.")

    @property
    def prefix(self) -> str:
        """The shell-quoted command, to which the page's script appends the override."""
        return shlex.join(self.arguments)

    @property
    def template(self) -> str:
        """The command with a placeholder for the ids, for the terminal and for a page whose script does not run."""
        return shlex.join([*self.arguments, f"{self.key}=[{PLACEHOLDER}]"])

    @property
    def template_hint(self) -> str:
        """The sentence that precedes `template`."""
        return f"Replace {PLACEHOLDER} with your choice of {', '.join(self.labels)}, separated by commas:"
