"""The CPU bridge. Stock fleet assumes a GPU, but only in its transport and its device checks.

The bridge moves bytes (`groups`) and answers device questions (`device_stubs`). It does no
scheduling and no arithmetic, and it is off on a device. Where it stands in for something that a
device could get wrong, it says so in the result. It goes by what is there and not by version
numbers: a patch is made only where it is needed, and fails if its target is gone.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

STREAMS = "the order of work on streams, since the CPU bridge passes a pipeline's tensors itself"
COPIES = "copies between host and device, which the CPU bridge stands in for"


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
