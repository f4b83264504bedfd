"""The same cases three ways, in one run: as upstream suites run them, our default, and the floor.

    python benchmarks/speed.py --tier quick --unittest
    python benchmarks/speed.py -k TestReshard.
    python benchmarks/speed.py --no-stock

stock     each phase through torchrun or paddle.distributed.launch, one at a time, nothing shared.
          A phase that several cases need is timed once, and counted for each of them.
default   `sameloss run`, from before its first import of a framework to its last verdict.
floor     the CPU time of the ranks' actions (training, saving, loading), over the cores.

It needs a machine that is doing nothing else.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import psutil

from sameloss.suite.results import Run
from sameloss.suite.run import catalogue
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import Settings

CORES = len(os.sched_getaffinity(0))


def run(cases, out=None, **settings):
    frameworks = {name for case in cases for name in case.frameworks}
    with Runner(Settings(device="cpu", **settings), frameworks, out) as runner:
        done = Run(runner.environment(), list(runner.run(cases)))
    runner.account_for(done)
    for result in done.results:
        if result.red:
            print(result.id, result.explanation, sep="\n")
    return done, runner.setup_seconds


def watch_memory(readings, over):
    """The whole machine's, so that pages that forked ranks share count once."""
    while not over.wait(0.5):
        readings.append(psutil.virtual_memory().available)


def cpu_seconds(who):
    return sum(resource.getrusage(who)[:2])


def default_way(cases, out):
    readings, over = [psutil.virtual_memory().available], threading.Event()
    threading.Thread(target=watch_memory, args=(readings, over), daemon=True).start()
    before = cpu_seconds(resource.RUSAGE_SELF)
    ours, setup = run(cases, out)
    over.set()
    memory = (readings[0] - min(readings)) / 2**30
    floor = ours.work_seconds / CORES
    print(f"{ours.summary}, on {CORES} cores, in {memory:.1f} GiB")
    print(f"default  {ours.seconds:6.1f} s")
    print(f"floor    {floor:6.1f} s   default / floor {ours.seconds / floor:.2f}")
    parts = {
        "the ranks' actions": ours.work_seconds,
        "forming groups and building models": setup,
        "imports, forks and exits": cpu_seconds(resource.RUSAGE_CHILDREN)
        - (ours.work_seconds + setup),
        "the referee and judging": cpu_seconds(resource.RUSAGE_SELF) - before,
    }
    parts["idle, or not ours"] = ours.seconds * CORES - sum(parts.values())
    for name, seconds in parts.items():
        print(f"  {seconds / CORES / ours.seconds:6.1%}  {name}")
    return ours


def stock_way(cases, ours):
    stock, _ = run(cases, launcher="stock", jobs=1)
    seconds = sum(result.seconds for result in stock.results)
    print(f"stock    {seconds:6.1f} s   stock / default {seconds / ours.seconds:.1f}")
    curves = {result.id: result.curves for result in ours.results}
    same = sum(result.curves == curves[result.id] for result in stock.results)
    print(f"{stock.summary}; the losses are identical to the default's in {same} of {len(cases)}")


def timed(*arguments, **variables):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        environment = {**os.environ, **variables, "SAMELOSS_OUT": out, "SAMELOSS_DEVICE": "cpu"}
        command = [sys.executable, "-m", *arguments]
        subprocess.run(
            command, env=environment, cwd=Path(__file__).parents[1], check=True, capture_output=True
        )
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("-k", dest="patterns", action="append", default=[])
    parser.add_argument("--tier", default="full")
    parser.add_argument("--no-stock", action="store_true", help="leave out the slow way")
    parser.add_argument("--unittest", action="store_true", help="time `unittest discover` too")
    parser.add_argument("--out", type=Path, help="keep the default run's results here")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    cases = catalogue.select(arguments.patterns, arguments.tier)
    if not cases:
        parser.error("no case matches")

    ours = default_way(cases, arguments.out)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
        ours.write(arguments.out)
    print(f"list {timed('sameloss', 'list'):.2f} s, --help {timed('sameloss', '--help'):.2f} s")
    if arguments.unittest:
        patterns = [word for pattern in arguments.patterns for word in ("-k", pattern)]
        seconds = timed("unittest", "discover", *patterns, SAMELOSS_TIER=arguments.tier)
        print(f"unittest {seconds:6.1f} s   unittest / default {seconds / ours.seconds:.2f}")
    if not arguments.no_stock:
        stock_way(cases, ours)


if __name__ == "__main__":
    main()
