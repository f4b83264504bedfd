"""The GPUs that the drivers show, whether or not a framework can use them."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def visible_gpus() -> int:
    nvidia = _left_by(_nvidia_gpus(), "CUDA_VISIBLE_DEVICES")
    # ROCm's variable filters first. HIP's filters what is left, and overrides CUDA's.
    hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    return nvidia + _left_by(_left_by(_amd_gpus(), "ROCR_VISIBLE_DEVICES"), hip)


def _nvidia_gpus() -> int:
    try:
        listing = subprocess.check_output(
            ["nvidia-smi", "-L"], text=True, timeout=20, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def _amd_gpus() -> int:
    """Count AMD GPUs. The driver lists CPUs too, with the id 0."""
    count = 0
    for path in AMD_NODES.glob("*/gpu_id"):
        with suppress(OSError):  # a container may not read the GPUs that it was not given
            count += path.read_text().strip() != "0"
    return count


def _left_by(count: int, variable: str) -> int:
    if variable not in os.environ:
        return count
    listed = os.environ[variable].split(",")
    return min(count, sum(each.strip() not in ("", "-1") for each in listed))
