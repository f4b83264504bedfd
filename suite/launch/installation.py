"""The runner's handle on one framework: its interpreter and its warm process."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sameloss.suite.launch import processes
from sameloss.suite.launch.job import Job, Outcome

IMPORT_SECONDS = 600
EXIT_SECONDS = 20
RANK_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS repeats itself only with a fixed workspace
    "NVIDIA_TF32_OVERRIDE": "0",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Findings:
    """What the warm process found. `missing` and `broken` are reasons; `gpus` are names."""

    version: str = ""
    python: str = ""
    cpu_transport: str = ""
    gpu_build: bool = False
    gpus: Sequence[str] = ()
    missing: str = ""
    broken: str = ""


class Installation:
    def __init__(self, framework: str, python: str, scratch: Path, wants_gpus: bool) -> None:
        self.framework, self.python = framework, python
        self._log = scratch / f"{framework}.log"
        self._findings: Future[Findings] = Future()
        self._waiting: dict[str, Future[None]] = {}
        self._lock, self._gone = threading.Lock(), False
        # Another interpreter gets this package alone, none of the runner's other packages.
        own = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
        path = {"PYTHONPATH": os.pathsep.join([str(scratch / "lib"), *own]), "TMPDIR": str(scratch)}
        visible = json.dumps(os.environ.get("CUDA_VISIBLE_DEVICES") if wants_gpus else "")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [python, "-m", "sameloss.suite.launch.warm", framework, str(scratch), visible],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=scratch,
                env={**os.environ, **RANK_ENVIRONMENT, **path},
                start_new_session=True,  # Ctrl-C goes to the runner alone, which then ends it
                bufsize=0,
            )
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def findings(self) -> Findings:
        if not wait([self._findings], IMPORT_SECONDS).done:
            self._settle(
                Findings(broken=f"importing {self.framework} took over {IMPORT_SECONDS} s")
            )
        return self._findings.result()

    @property
    def gpu_ids(self) -> list[str]:
        count, visible = len(self.findings.gpus), os.environ.get("CUDA_VISIBLE_DEVICES")
        ids = [each.strip() for each in visible.split(",")] if visible else map(str, range(count))
        return list(ids)[:count]

    def run(self, job: Job, folder: Path) -> Outcome:
        assert self._process.stdin
        job.write(folder)
        over: Future[None] = Future()
        with self._lock:
            if self._gone:
                return Outcome("crash", self._last_words())
            self._waiting[str(folder)] = over
            with suppress(BrokenPipeError, ValueError):  # then the listener sees the end
                self._process.stdin.write(json.dumps(str(folder)).encode() + b"\n")
        over.result()
        return Outcome.read(folder)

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
                    self._settle(Findings(**reply))
                else:
                    self._waiting.pop(reply).set_result(None)
        self._settle(Findings(broken=self._last_words()))
        with self._lock:
            self._gone = True
            for over in self._waiting.values():
                over.set_result(None)

    def _settle(self, findings: Findings) -> None:
        with self._lock:
            if not self._findings.done():
                self._findings.set_result(findings)

    def _last_words(self) -> str:
        log = processes.tail(self._log, 8)
        return f"the process that imports {self.framework} with {self.python} died\n{log}".strip()
