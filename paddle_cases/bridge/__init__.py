"""The CPU bridge. Stock fleet assumes a GPU, but only in its transport and its device checks.

The bridge moves bytes (`groups`) and answers device questions (`answers`). It never touches
scheduling, arithmetic or checkpoints, and it is off on a GPU. It goes by what is there and not by
version numbers: a patch is made only where it is needed, and fails if its target is gone.
"""

import pkgutil
from collections.abc import Callable
from typing import Any


class BridgeError(RuntimeError):
    pass


def patch(target: str, replacement: Callable[[Any], Any]) -> None:
    """Replace `module:attribute` with `replacement(original)`."""
    owner, _, name = target.rpartition("." if "." in target.partition(":")[2] else ":")
    try:
        original = pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        raise BridgeError(f"the CPU bridge must patch {target}, which this Paddle lacks") from None
    setattr(pkgutil.resolve_name(owner), name, replacement(original))
