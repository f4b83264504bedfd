"""Every check of a real trainer that the tests know, with its right verdict.

`tests/trainers` runs them live, and `tests/recorded` replays what those runs recorded.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field

TORCH, PADDLE = "torch,torch._dynamo", "paddle"
GROUPS = ("resumes", "ports", "parallel", "libraries", "layouts", "fleet")


@dataclass(frozen=True)
class Check:
    name: str
    arguments: list[str]  # of `sameloss check`, which runs in the checkout
    status: str
    lost: list[str] | None = None  # None for any
    says: Sequence[str] = ()
    warm: str = ""  # the modules to import only once, if the command is `python SCRIPT`
    environment: str = ""  # that of scripts/test_trainers.sh whose `python` it needs
    # Among the arguments, `{python}` is the tests' own.
    edits: dict[str, str] = field(default_factory=dict)  # made in a copy of its script

    def verify(self, result):
        text = "\n".join([result.message, *result.notes])
        lost = list(result.lost)
        assert (result.status, lost) == (self.status, lost if self.lost is None else self.lost), (
            text
        )
        for part in self.says:
            assert part in text


def checks():
    """Return them by name, each with its group."""
    found = [(g, c) for g in GROUPS for c in importlib.import_module(f"trainers.{g}").CHECKS]
    by_name = {check.name: (group, check) for group, check in found}
    assert len(by_name) == len(found)
    return by_name
