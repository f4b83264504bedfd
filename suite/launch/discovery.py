"""What a warm process finds out about its framework: the version, the devices, and whether ranks
may be forked from it."""

import importlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import traceback
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from sameloss.common.spec.device import Device
from sameloss.suite.backend import Backend, backend_for
from sameloss.suite.backend.parts import DeviceModule
from sameloss.suite.launch import processes
from sameloss.suite.launch.availability import Findings

TRIAL_SECONDS = 120
NO_DRIVER = re.compile(r"/dev/(null|zero|u?random|tty.*|pts/.*|shm/.*)")


def import_for_ranks(framework: str) -> DeviceModule:
    """Import all that a rank needs, and return the framework's `device` module."""
    device = backend_for(framework).device_module()
    for name in (*device.WARM_MODULES, "sameloss.suite.worker.phase_runner"):
        with suppress(ImportError):  # a rank that needs it will say so
            importlib.import_module(name)
    return device


def discover(framework: str, package: str) -> Findings:
    backend, python = backend_for(framework), platform.python_version()
    try:
        version = _version(backend)
        if not backend.supports(version):
            outdated = (
                f"{framework} {version} is older than {backend.oldest}, the oldest that sameloss "
                f"runs on: {backend.source}, or leave it out with --framework"
            )
            return Findings(version, python, outdated=outdated)
        device = import_for_ranks(framework)
        if package != framework:  # in a process of its own, since a library patches its framework
            with suppress(Exception):  # a rank that needs what is missing will say so
                backend.warm_up(package)
        devices, forks = _devices(device)
        if not devices:  # on a device, a rehearsal would start the driver
            with suppress(Exception):  # it only saves time, and some versions lack what it uses
                backend.trainer_module().rehearse()
        on_cpu = backend.transport_module().ON_CPU
        found = Findings(device.version(), python, on_cpu, device.built_for_gpu(), devices, forks)
        if package == framework:
            return found
        return replace(found, library_version=str(importlib.import_module(package).__version__))
    except BaseException:
        reason = "\n".join(traceback.format_exc().splitlines()[-6:])
        return Findings(broken=f"{package} is installed but fails to import:\n{reason}")


def _version(backend: Backend) -> str:
    """Find the version, even of a build that is too old to import beside current libraries."""
    try:
        return str(importlib.import_module(backend.name).__version__)
    except Exception:
        for name in backend.distributions:
            with suppress(importlib.metadata.PackageNotFoundError):
                if not backend.supports(version := importlib.metadata.version(name)):
                    return version
        raise


def _devices(device: DeviceModule) -> tuple[list[Device], bool]:
    """Return the devices, and whether a fork of this process can use them. Listing devices starts
    the driver, and a driver does not survive a fork, so a child process tries first."""
    if not _driver_has_started() and (devices := _tried_in_a_fork(device)):
        return devices, True
    devices = device.visible_devices()
    return devices, not devices


def _driver_has_started() -> bool:
    """Detect a running driver by its extra thread, or by a device file that it has open."""
    files = re.findall(r" (/dev/.*?)(?: \(deleted\))?$", Path("/proc/self/maps").read_text(), re.M)
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            files.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    has_file = any(name.startswith("/dev/") and not NO_DRIVER.fullmatch(name) for name in files)
    return has_file or len(os.listdir("/proc/self/task")) > 1


def _tried_in_a_fork(device: DeviceModule) -> list[Device]:
    """Return the devices if a forked child can compute on the first one, or else none."""
    answer = Path(f"devices-{os.getpid()}.json")

    def trial() -> None:
        signal.alarm(TRIAL_SECONDS)
        if devices := device.visible_devices():
            device.try_out(devices[0])
            answer.write_text(json.dumps([asdict(each) for each in devices]))

    os.waitpid(processes.fork(trial), 0)
    return [Device(**each) for each in json.loads(answer.read_text())] if answer.exists() else []
