"""Runs many checks of ports from one process that has imported the frameworks."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from sameloss.suite.report.reading import read_run

ROOT = Path(__file__).parent.parent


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
