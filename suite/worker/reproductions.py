"""Runs a stand-alone script of `repros/` in a rank, as if a launcher had started it there."""

import sys
import tempfile
from importlib.resources import files

from sameloss.suite.backend.context import RankContext


def run(context: RankContext, package: str, name: str) -> None:
    """Run a script with this rank's device as its argument. Paddle's use the current one."""
    script, device = files(package) / f"{name}.py", context.device
    sys.argv = [str(script), "cpu" if device.is_cpu else f"{device.type}:{device.index}"]
    tempfile.tempdir = str(context.folder)  # ranks on other hosts must see a checkpoint too
    # Unlike runpy, this keeps the script's assertions under `python -O`.
    code = compile(script.read_bytes(), str(script), "exec", optimize=0)
    exec(code, {"__name__": "__main__", "__file__": str(script)})
