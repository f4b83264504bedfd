"""The same cases three ways, in one run: as upstream suites run them, our default, and the floor.

    python benchmarks/speed.py --tier quick --unittest
    python benchmarks/speed.py -k TestReshard.
    python benchmarks/speed.py --no-stock

stock     each phase through torchrun or paddle.distributed.launch, one at a time, nothing shared.
          A phase that several cases need is timed once, and counted for each of them.
default   `sameloss run`, from before its first import of a framework to its last verdict.
floor     the CPU time of the ranks' actions (training, saving, loading), over the cores.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import psutil

from sameloss.suite import catalogue
from sameloss.suite.report.results import Run
from sameloss.suite.runner import Runner
from sameloss.suite.settings import Settings


def run(cases, out=None, **settings):
    started = time.monotonic()
    frameworks = {name for case in cases for name in case.frameworks}
    with Runner(Settings(device="cpu", **settings), frameworks, out) as runner:
        done = Run(runner.environment(), list(runner.run(cases)))
    done.seconds = time.monotonic() - started
    for result in done.results:
        if result.red:
            print(result.id, result.explanation, sep="\n")
    return done, runner.cpu_seconds


def watch_memory(peak, over):
    """Proportional set sizes, so that pages that forked ranks share count once."""
    while not over.wait(5):
        total = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        peak[0] = max(peak[0], total)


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
    cases, cores = (
        catalogue.select(arguments.patterns, arguments.tier),
        len(os.sched_getaffinity(0)),
    )

    peak, over = [0], threading.Event()
    threading.Thread(target=watch_memory, args=(peak, over), daemon=True).start()
    ours, work = run(cases, arguments.out)
    over.set()
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
        ours.write(arguments.out)
    own, children = (
        sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(f"{ours.summary}, on {cores} cores, at most {peak[0] / 2**30:.1f} GiB")
    print(f"default  {ours.seconds:6.1f} s")
    print(f"floor    {work / cores:6.1f} s   default / floor {ours.seconds * cores / work:.2f}")
    print(
        f"CPU time: actions {work:.0f} s, imports, forks and set-up {children - work:.0f} s, "
        f"referee and judging {own:.0f} s, idle {ours.seconds * cores - own - children:.0f} s"
    )
    print(
        f"list {timed('sameloss', 'list'):.2f} s, --help {timed('sameloss', '--help'):.2f} s",
        flush=True,
    )
    if arguments.unittest:
        patterns = [word for pattern in arguments.patterns for word in ("-k", pattern)]
        seconds = timed("unittest", "discover", *patterns, SAMELOSS_TIER=arguments.tier)
        print(
            f"unittest {seconds:6.1f} s   unittest / default {seconds / ours.seconds:.2f}",
            flush=True,
        )
    if not arguments.no_stock:
        stock, _ = run(cases, launcher="stock", jobs=1)
        seconds = sum(result.seconds for result in stock.results)
        print(f"stock    {seconds:6.1f} s   stock / default {seconds / ours.seconds:.1f}")
        print(stock.summary)


if __name__ == "__main__":
    main()
