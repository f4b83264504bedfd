"""Standard streams that are closed, full, or without a reader."""

import os
import sys
from typing import TextIO


def open_closed_ones() -> None:
    """Point closed streams at /dev/null, or the next file opened would receive their output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115


def discard(stream: TextIO) -> None:
    """Point a broken stream at /dev/null, or Python would fail again on its buffer at exit."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def complain(text: object) -> None:
    try:
        print(f"sameloss: {text}", file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)
