"""The runner's handle on a warm process."""

import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sameloss.suite.backend import FRAMEWORK_OF
from sameloss.suite.launch import processes, shortage
from sameloss.suite.launch.availability import Findings
from sameloss.suite.launch.plan import Outcome

IMPORT_SECONDS = 600
EXIT_SECONDS = 20
RANK_ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS repeats itself only with a fixed workspace
    "NVIDIA_TF32_OVERRIDE": "0",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


class WarmHandle:
    """Starts a warm process (see `warm`), and asks it to run phases."""

    def __init__(
        self, package: str, python: str, scratch: Path, variables: Mapping[str, str]
    ) -> None:
        self.package, self.python = package, python
        self._findings: Future[Findings] = Future()
        self._waiting: dict[str, Future[Outcome]] = {}
        self._lock, self._gone = threading.Lock(), False
        # Another interpreter gets only this package, and none of the runner's other packages.
        own = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
        path = {"PYTHONPATH": os.pathsep.join([str(scratch / "lib"), *own]), "TMPDIR": str(scratch)}
        with (
            shortage.named(scratch),
            tempfile.NamedTemporaryFile(suffix=".log", dir=scratch, delete=False) as log,
        ):
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                [
                    python,
                    "-m",
                    "sameloss.suite.launch.warm",
                    FRAMEWORK_OF[package],
                    package,
                    str(scratch),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=scratch,
                env={**os.environ, **RANK_ENVIRONMENT, **variables, **path},
                start_new_session=True,  # Ctrl-C goes to the runner alone, which then ends it
                bufsize=0,
            )
            try:
                threading.Thread(target=self._listen, daemon=True).start()
            except RuntimeError:
                with self._process:  # after a hang-up it would remove the shared scratch folder
                    os.killpg(self._process.pid, signal.SIGKILL)
                raise

    @property
    def findings(self) -> Findings:
        if not wait([self._findings], IMPORT_SECONDS).done:
            self._settle(Findings(broken=f"importing {self.package} took over {IMPORT_SECONDS} s"))
        return self._findings.result()

    def start(self, folder: Path) -> Future[Outcome]:
        """Start the phase whose `LaunchPlan` is in `folder`."""
        assert self._process.stdin
        outcome: Future[Outcome] = Future()
        with self._lock:
            if self._gone:
                outcome.set_result(Outcome("crash", self._death_message()))
                return outcome
            self._waiting[str(folder)] = outcome
            with suppress(BrokenPipeError, ValueError):  # then the listener sees the end
                self._process.stdin.write(json.dumps(str(folder)).encode() + b"\n")
        return outcome

    def hang_up(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self) -> None:
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as replies, suppress(ValueError):
            for reply in map(json.loads, replies):
                if isinstance(reply, dict):
                    self._settle(Findings.from_dict(reply))
                else:
                    self._finish(*reply)
        self._settle(Findings(broken=self._death_message()))
        with self._lock:
            self._gone = True
            for outcome in self._waiting.values():
                outcome.set_result(Outcome("crash", self._death_message()))

    def _finish(self, folder: str, status: int) -> None:
        outcome = self._waiting.pop(folder)
        try:
            shortage.raise_for(status)
            outcome.set_result(Outcome.read(Path(folder)))
        except OSError as error:
            outcome.set_exception(error)

    def _settle(self, findings: Findings) -> None:
        if findings.broken:
            text = f"{findings.broken}\n{processes.tail(self._log)}"
            if lack := shortage.explain(text, self._log.parent):
                findings = replace(findings, broken=f"{shortage.HEADING}: {lack}")
        with self._lock:
            if not self._findings.done():
                self._findings.set_result(findings)

    def _death_message(self) -> str:
        log = processes.tail(self._log, 8)
        return f"the process that imports {self.package} with {self.python} died\n{log}".strip()
