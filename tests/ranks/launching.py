"""For tests that start ranks and then look for their processes."""

import time
from contextlib import suppress

import psutil

from sameloss import Layout, Phase, Scenario
from sameloss.common.spec.phase import Call
from sameloss.common.spec.scenario import Case, Holds
from sameloss.suite.scenarios.patterns import DEMANDING

TWO = Layout(pp=2)


def calling(function, *arguments, framework="torch", before=(), needs=()):
    actions = (*before, Call(f"in_ranks:{function}", arguments, needs))
    scenario = Scenario("call", [Holds(Phase(TWO, DEMANDING, actions))]).bound(framework)
    return Case(f"{framework}.{function}", scenario)


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
