"""Runs many checks of ports from one process that has imported the frameworks."""

import json
import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from sameloss.suite.report.reading import read_run

ROOT = Path(__file__).parent.parent
PAIR = "tests/trainers/port_pair.py"
MISTAKES = runpy.run_path(str(ROOT / PAIR))["MISTAKES"]
# These take the same path as another mistake does, and are left to scripts/test_ports.sh.
FURTHER = (
    "leaky_slope", "padding_mode", "pool_excludes_padding", "channels_last", "softmax_axis",
    "residual_after_norm", "label_smoothing", "adam_epsilon",
)  # fmt: skip


def arguments(script, original, port, *options):
    """`original` and `port` are the script's arguments on each side. A `{}` in the script's name
    stands for Torch in the original, and for Paddle in the port."""
    ours, theirs = ([sys.executable, str(ROOT / script.format(f))] for f in ("torch", "paddle"))
    against = shlex.join([*theirs, *port.split()])
    return [*map(str, options), "--against", against, "--", *ours, *original.split()]


def checked(folder, checks, imported="torch._dynamo,paddle"):
    """Return the result of each check, by its name."""
    lists = [["--out", str(folder / name), *words] for name, words in checks.items()]
    driver = [sys.executable, ROOT / "tests/trainers/warm_check.py", imported]
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "examples/ports")))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    done = subprocess.run(
        [*driver, json.dumps(lists)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return {name: read_run(folder / name).results[0] for name in checks}
