"""A rank's side of a Slurm step: its network address, and the process that watches it."""

import array
import fcntl
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sameloss.suite.backend.context import RankContext, is_loopback
from sameloss.suite.launch import processes, slurm

_LIST_INTERFACES = 0x8912  # SIOCGIFCONF
_INTERFACE = struct.Struct("16s4x4s16x")


def run_with_heartbeat(
    folder: Path, rank: int, work: Callable[[], None], ended: Callable[[int], None]
) -> None:
    """Run `work` in a child, and send a heartbeat until the phase is over.

    This process outlives the child, or Slurm would kill the peers and hide which rank died first.
    """
    stepd = os.getppid()
    processes.adopt_orphans()
    child = processes.fork(work)
    # If slurmstepd is killed, its tasks go on, so ask for a signal when it dies. That signal comes
    # once for each of its threads, so poll for it: a handler could run again during the clean-up.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    processes.die_with_parent(stepd, signal.SIGTERM)
    try:
        with suppress(FileNotFoundError):  # the run is gone, and its folder with it
            while not slurm.is_over(folder):
                if child and (found := os.waitpid(child, os.WNOHANG))[0]:
                    child = 0
                    ended(found[1])
                slurm.send_heartbeat(folder, rank)
                time.sleep(
                    slurm.HEARTBEAT_SECONDS
                )  # `sigtimedwait` takes a suspension for a signal
                if signal.SIGTERM in signal.sigpending():
                    sys.exit(1)
    finally:
        processes.end_descendants()


def locate(context: RankContext) -> RankContext:
    """Return the context with an address that other nodes can reach, and make gloo and NCCL use it.

    A host's own name often resolves to loopback, so it does not help. But each node knows the
    address that `srun` called from, and the route to that address uses the cluster's network.
    """
    if int(os.environ["SLURM_STEP_NUM_NODES"]) == 1:
        return context
    context.publish(f"caller-{context.rank}", os.environ["SLURM_LAUNCH_NODE_IPADDR"])
    callers = [context.receive(f"caller-{rank}") for rank in range(context.layout.world)]
    caller = next((each for each in callers if not is_loopback(each)), None)
    if caller is None:  # the nodes are one machine
        return context
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((caller, 9))  # this chooses a route, and sends nothing
        address = probe.getsockname()[0]
        interface = _interfaces(probe)[address]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without =, eth1 means eth10 too
    return replace(context, address=address)


def _interfaces(probe: socket.socket) -> dict[str, str]:
    """Return the interfaces' names by IPv4 address. A rank's interpreter may not have psutil."""
    table = array.array("B", bytes(_INTERFACE.size * 1024))
    request = struct.pack("iP", len(table), table.buffer_info()[0])
    size, _ = struct.unpack("iP", fcntl.ioctl(probe, _LIST_INTERFACES, request))
    rows = _INTERFACE.iter_unpack(table[:size])
    return {socket.inet_ntoa(address): name.rstrip(b"\0").decode() for name, address in rows}
