"""Runs `sameloss check` many times, and pays for a framework's import only once.

Its argument names the modules to import (a,b). Each line of its input has the JSON of a file for
the recordings and of a check's arguments; it answers with a line once that check has ended. With
modules, a forked child runs the script where `check` would start a new Python. Each run is still a
process, and is killed.
"""

import gc
import importlib
import json
import os
import runpy
import sys
from pathlib import Path

from recorded import store

from sameloss.suite.check.probe.watcher import install
from sameloss.suite.check.runner.launcher import CommandError, Launcher
from sameloss.suite.cli.main import main


def run_here(_, command, environment):
    os.environ.update(environment)
    install()
    sys.argv, sys.path[0] = command[1:], str(Path(command[1]).parent.absolute())
    runpy.run_path(command[1], run_name="__main__")


def recording(launcher, job, launch=Launcher.launch):
    try:
        runs[job.label] = run = launch(launcher, job)
    except CommandError as error:
        runs[job.label] = store.Failure(str(error), error.status)
        raise
    return run


for name in filter(None, sys.argv[1].split(",")):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a GPU does not survive a fork
    importlib.import_module(name)
    os.execvpe = run_here
gc.freeze()
Launcher.launch = recording
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    (file, arguments), runs = json.loads(line), {}
    status = main(["check", *arguments])
    store.write(Path(file), {"runs": runs})
    print(status, file=answers, flush=True)
