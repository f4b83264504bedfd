"""One framework, or its library of models, in one interpreter, as the runner sees it."""

import threading
from collections.abc import Sequence
from pathlib import Path

from sameloss.common.spec.device import Device
from sameloss.suite.backend import FRAMEWORK_OF, backend_for
from sameloss.suite.launch.availability import Findings
from sameloss.suite.launch.warm_handle import WarmHandle


class Installation:
    """Owns a framework's warm processes. The first one sees the user's devices. If there are any,
    CPU ranks come from a second one that sees none, since a framework touches a visible GPU even
    for work on the CPU."""

    def __init__(self, package: str, python: str, scratch: Path, wants_devices: bool) -> None:
        self.package, self.framework = package, FRAMEWORK_OF[package]
        self.python, self._scratch = python, scratch
        self._hiding = backend_for(self.framework).without_devices()
        first = WarmHandle(package, python, scratch, {} if wants_devices else self._hiding)
        self._warm, self._wants_devices = [first], wants_devices
        self._lock, self._closed = threading.Lock(), False

    @property
    def findings(self) -> Findings:
        return self._warm[0].findings

    @property
    def versions(self) -> dict[str, str]:
        """The framework's version, and the library's if this is one."""
        return {self.package: self.findings.library_version} | {
            self.framework: self.findings.version
        }

    @property
    def devices(self) -> Sequence[Device]:
        return self.findings.devices if self._wants_devices else ()

    def warm_process(self, kind: str) -> WarmHandle:
        if kind != "cpu" or not self.devices:
            return self._warm[0]
        with self._lock:
            if len(self._warm) == 1 and not self._closed:
                second = WarmHandle(self.package, self.python, self._scratch, self._hiding)
                self._warm.append(second)
            return self._warm[-1]

    def hang_up(self) -> None:
        with self._lock:
            self._closed = True
        for each in self._warm:
            each.hang_up()

    def wait(self) -> None:
        for each in self._warm:
            each.wait()
