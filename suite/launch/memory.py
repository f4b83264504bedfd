"""How much memory this process and its children may still take."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

OWN_GROUPS, MOUNTS = Path("/proc/self/cgroup"), Path("/proc/self/mountinfo")
# For each version of cgroups: the limit, the usage, and the prefix of the figures for a whole tree.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free() -> int:
    """Return the free bytes. A container or a Slurm job may have far less than its machine."""
    least = int(psutil.virtual_memory().available)
    for kind, group in _groups():
        limit, usage, prefix = _FILES[kind]
        with suppress(OSError, ValueError):  # it has no limit
            room = int((group / limit).read_text()) - int((group / usage).read_text())
            # The usage counts cached files, which the kernel drops to make room.
            stat = (group / "memory.stat").read_text()
            cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.MULTILINE)
            least = min(least, room + sum(map(int, cached)))
    return max(least, 0)


def is_in_memory(folder: Path) -> bool:
    """Whether files in this folder take memory, as they do in /tmp on many systems."""
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")


def _groups() -> Iterator[tuple[str, Path]]:
    """The folders of this process's memory cgroup and of all that contain it."""
    own = {}
    with suppress(OSError, ValueError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own["cgroup" if controllers else "cgroup2"] = Path(path)
        for line in MOUNTS.read_text(errors="replace").splitlines():
            (root, point), (kind, *_, options) = line.split()[3:5], line.split(" - ")[1].split()
            has_memory = kind == "cgroup2" or "memory" in options.split(",")
            # A container's mount starts at its own group.
            if kind in own and has_memory and own[kind].is_relative_to(root):
                below = own[kind].relative_to(root)
                yield from ((kind, point / each) for each in (below, *below.parents))
