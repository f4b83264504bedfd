"""`--cpu-bridge`: turns a framework's bridge on in a trainer, and notes what it stood in for."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sameloss.suite.backend import Backend
from sameloss.suite.check.probe.log import append
from sameloss.suite.worker import workarounds

FILE = "bridge.jsonl"  # all the processes of a run append to it


class Bridged(NamedTuple):
    """What the bridge did in some runs. Both are empty if it stayed off."""

    transport: str
    unproven: tuple[str, ...]


def turn_on(backend: Backend, folder: Path) -> None:
    @functools.cache
    def declare(kind: str, text: str) -> None:
        append(folder / FILE, [kind, text])

    workarounds.declare_to(declare)
    if transport := backend.bridge(folder):
        declare("transport", transport)


def read(folders: Iterable[Path]) -> Bridged:
    files = (folder / FILE for folder in folders)
    # What follows the last newline is a line that a kill has cut short.
    lines = {line for file in files if file.exists() for line in file.read_text().split("\n")[:-1]}
    declared = sorted(map(json.loads, lines))
    return Bridged(
        ", ".join(text for kind, text in declared if kind == "transport"),
        tuple(text for kind, text in declared if kind == "unproven"),
    )
