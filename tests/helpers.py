"""What tests of several subjects share."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DISCOVER = """
import sys, unittest

def ids(suite):
    for test in suite:
        yield from ids(test) if isinstance(test, unittest.TestSuite) else [test.id()]

print(*ids(unittest.defaultTestLoader.discover(sys.argv[1])), sep="\\n")
assert not {"torch", "paddle"} & set(sys.modules)
"""


def shell(script, cwd, **variables):
    command = f'set -euo pipefail; source "$0"; {script}'
    return subprocess.run(
        ["bash", "-c", command, ROOT / "scripts/environments.sh"],
        cwd=cwd,
        env={**os.environ, "PYTHON": sys.executable, "SAMELOSS_VENVS": str(cwd), **variables},
        capture_output=True,
        text=True,
        timeout=600,
    )


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
