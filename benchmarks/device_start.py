"""How ranks on a device start, three ways in one run.

    TESTDEVICE_COUNT=1 scripts/stand_in.sh testdevice .venv/bin/python benchmarks/device_start.py

cold     each rank imports its framework once it has its device.
ahead    each rank imports it while earlier phases use the device.
forked   ranks are forked from one import.

The test device plays a driver that the import starts, for the first two.
"""

import os
import time
from unittest import mock

from sameloss.suite.launch.pool import Pool
from sameloss.suite.run import catalogue
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import Settings

CASES = [
    case
    for case in catalogue.select(["test_handover", "test_optimizers", "test_parity"])
    if all(phase.layout.world == 1 for phase in case.scenario.phases)
]


def seconds(driver):
    os.environ["TESTDEVICE_DRIVER"] = driver
    started = time.monotonic()
    with Runner(Settings(device="testdevice"), ("torch", "paddle"), None) as runner:
        runner.require_what_was_asked_for()
        statuses = {result.status for result in runner.run(CASES)}
    if statuses != {"pass"}:
        raise SystemExit(f"Not all cases passed: {statuses}")
    return time.monotonic() - started


def main():
    with mock.patch.object(Pool, "_may_wait", return_value=False):
        times = {"cold": seconds("thread")}
    times |= {"ahead": seconds("thread"), "forked": seconds("")}
    print(f"{len(CASES)} cases of one rank, on {len(os.sched_getaffinity(0))} cores")
    for name, each in times.items():
        print(f"{name:7} {each:6.1f} s   cold / {name} {times['cold'] / each:.1f}")


if __name__ == "__main__":
    main()
