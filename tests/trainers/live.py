"""Runs checks of real trainers."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from recorded import store

from sameloss.suite.report.reading import read_run

ROOT = Path(__file__).parents[2]


class Checker(ExitStack):
    """Keeps one process for each set of imports, until the end of its block."""

    def __init__(self, temporary=None):
        super().__init__()
        self._temporary = temporary
        self._servers = {}

    def run(self, check, out):
        """Return the check's result, and the recordings of its runs."""
        out.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            arguments = [w.replace("{port}", str(free.getsockname()[1])) for w in check.arguments]
        arguments = [sys.executable if word == "{python}" else word for word in arguments]
        if check.edits:
            at = arguments.index("--") + 2
            source = (ROOT / arguments[at]).read_text()
            for old, new in check.edits.items():
                assert old in source
                source = source.replace(old, new, 1)
            arguments[at] = str(out / "train.py")
            Path(arguments[at]).write_text(source)
        server = self._server(check.warm, check.environment)
        request = [str(out / "runs"), ["--out", str(out / "results"), *arguments]]
        print(json.dumps(request), file=server.stdin, flush=True)
        assert server.stdout.readline(), "the process that runs the checks has ended"
        return read_run(out / "results").results[0], store.Stored(out / "runs")["runs"]

    def _server(self, warm, environment):
        if (warm, environment) not in self._servers:
            programs = Path(sys.executable).parent
            if environment:
                programs = Path(os.environ["LIBRARIES"], environment, "bin")
            temporary = str(self._temporary or self.enter_context(tempfile.TemporaryDirectory()))
            variables = os.environ | {
                "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
                "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
                "GLOO_SOCKET_IFNAME": "lo",
                "PADDLE_DISTRI_BACKEND": "gloo",
                "OMP_NUM_THREADS": "1",
                "TMPDIR": temporary,
            }
            if environment:  # they are installed with no bytecode
                variables.pop("PYTHONDONTWRITEBYTECODE", None)
                variables["HF_HOME"] = temporary
            server = subprocess.Popen(
                [sys.executable, "-m", "trainers.warm_check", warm],
                cwd=ROOT,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self._servers[warm, environment] = self.enter_context(server)
        return self._servers[warm, environment]
