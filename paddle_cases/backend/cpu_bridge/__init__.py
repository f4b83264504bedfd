"""The CPU bridge lets fleet run on CPUs. Only fleet's transport and device checks need a GPU.

The bridge moves bytes (`groups`, `collectives`) and stubs out device queries (`device_stubs`). It
does no scheduling and no arithmetic, and it is off on a device. Only a user's own trainer
(`any_trainer`) also gets stand-ins for a few `kernels`. Where it stands in for something that a
device could get wrong, the result says so. It looks at which APIs exist, not at version numbers: a
patch is made only where it is needed, and fails if its target is gone.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

STREAMS = "the order of work on streams, since the CPU bridge passes a pipeline's tensors itself"
COLLECTIVES = "a device's own reduce-scatter and all-to-all, which the CPU bridge stands in for"
CONCAT = "the kernel c_concat, which the CPU bridge stands in for"
OVERLAPPING = "work that overlaps a collective, since the CPU bridge runs the two in turn"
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
