"""Which device each rank of a phase gets."""

from collections import Counter
from collections.abc import Iterable, Sequence

from sameloss.common.spec.device import Device

# An estimate of what a rank takes of a shared device: its context, kernels and NCCL's buffers.
RANK_BYTES = 1 << 30
# Processes take turns on a GPU, and one that waits in a collective uses up its turn.
MAX_RANKS_ON_A_DEVICE = 16


def capacity(device: Device, share: bool) -> int:
    """How many ranks the device takes at a time."""
    if not share:
        return 1
    fitting = device.memory // RANK_BYTES if device.memory else MAX_RANKS_ON_A_DEVICE
    return max(1, min(fitting, MAX_RANKS_ON_A_DEVICE))


def allot(
    devices: Sequence[Device], taken: Iterable[Device], world: int, share: bool
) -> tuple[Device, ...] | None:
    """Choose a device for each rank, or return None if the phase must wait for others to end.

    `taken` has one entry for each running rank. The ranks of a phase share a device only if there
    are fewer devices than ranks.
    """
    load = Counter((each.kind, each.index) for each in taken)
    chosen: list[Device] = []
    for _ in range(world):
        free = [each for each in devices if load[each.kind, each.index] < capacity(each, share)]
        if not free:
            return None
        best = min(free, key=lambda each: (chosen.count(each), load[each.kind, each.index]))
        load[best.kind, best.index] += 1
        chosen.append(best)
    # A phase that can have a device for each rank waits for that, and so uses the real links.
    crowded = len(set(chosen)) < min(world, len(devices))
    return None if crowded else tuple(chosen)
