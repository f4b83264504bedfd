"""Where a rank runs, and how it finds its peers before they have a process group."""

import ipaddress
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from sameloss.common.drafts import write_whole
from sameloss.common.spec.device import CPU, Device
from sameloss.common.spec.layout import Layout


@dataclass(frozen=True)
class RankContext:
    """What a rank knows about itself: its position in the layout, its device and its folder."""

    rank: int
    layout: Layout
    folder: Path
    device: Device = CPU
    shares_device: bool = False  # whether some ranks of this phase are on the same device
    address: str = "127.0.0.1"

    @property
    def tp_rank(self) -> int:
        return self.layout.coordinates(self.rank)["tp"]

    @property
    def pp_rank(self) -> int:
        return self.layout.coordinates(self.rank)["pp"]

    @property
    def dp_rank(self) -> int:
        return self.layout.coordinates(self.rank)["dp"]

    @property
    def cp_rank(self) -> int:
        return self.layout.coordinates(self.rank)["cp"]

    @property
    def spans_hosts(self) -> bool:
        return not is_loopback(self.address)

    def publish(self, name: str, value: str) -> None:
        write_whole({self.folder / "rendezvous" / name: value.encode()})

    def receive(self, name: str) -> str:
        """Wait for a value that some rank publishes. The phase's time limit bounds the wait."""
        folder, pause = self.folder / "rendezvous", 0.001
        # Listing the folder also refreshes a network file system's cache of missing files.
        while name not in os.listdir(folder):
            time.sleep(pause)
            pause = min(0.02, pause * 1.5)
        return (folder / name).read_text()

    def meet(self, name: str) -> None:
        """Wait until every rank has come to the point of this name."""
        self.publish(f"{name}-{self.rank}", "")
        for rank in range(self.layout.world):
            self.receive(f"{name}-{rank}")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def reserve_port(address: str) -> socket.socket:
    """Reserve a port with a socket that keeps other runs off it, but lets our server listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address, 0))
    return holder
