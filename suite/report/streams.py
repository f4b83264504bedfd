"""Standard streams that are closed, full, or without a reader."""

import os
import sys
from typing import TextIO


def open_closed_ones() -> None:
    """Or the next file to be opened would take the number, and get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115


def discard(stream: TextIO) -> None:
    """Python would fail again on what is left in the buffer, when it exits."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def complain(text: object) -> None:
    try:
        print(f"sameloss: {text}", file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)
