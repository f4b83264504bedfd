"""Runs `sameloss check` on a script many times, paying for the framework's import only once.

Arguments: modules to import (a,b), and a JSON list of argument lists. Where `check` would start a
new Python, its forked child runs the script. Each life is still a process, and is killed.
"""

import gc
import importlib
import json
import os
import runpy
import sys

from sameloss.suite.check.probe.watcher import install
from sameloss.suite.cli.main import main


def run_here(_, command, environment):
    os.environ.update(environment)
    install()
    sys.argv = command[1:]
    runpy.run_path(command[1], run_name="__main__")


os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a GPU does not survive a fork
for name in sys.argv[1].split(","):
    importlib.import_module(name)
gc.freeze()
os.execvpe = run_here
for arguments in json.loads(sys.argv[2]):
    main(["check", *arguments])
    sys.stdout.flush()
