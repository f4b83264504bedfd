"""The same `sameloss run` in this checkout and in another, and the ratio of their times.

    git worktree add ../before main
    python benchmarks/beside.py ../before
    python benchmarks/beside.py ../before --together --shard 1/8
    python benchmarks/beside.py ../before -k TestReshard.

Other options go to `sameloss run`. Each checkout runs its own cases, so with different cases a
shard is not the same part of both. The two runs go one after the other, which needs a machine that
is doing nothing else. With --together they meet the same load, and only the CPU times compare.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parents[1]


class Timing(NamedTuple):
    wall: float
    cpu: float
    status: int
    last_line: str


def sameloss(checkout, *arguments, **streams):
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    command = [sys.executable, "-m", "sameloss", *arguments]
    return subprocess.Popen(command, cwd=checkout, env=environment, **streams)


def timed(checkout, out, options):
    started = time.monotonic()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with sameloss(checkout, "run", "--device=cpu", f"--out={out}", *options, **streams) as run:
        said = run.stdout.read().strip()
        _, status, usage = os.wait4(run.pid, 0)  # which counts all its descendants
    wall, cpu = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    return Timing(wall, cpu, os.waitstatus_to_exitcode(status), said.rpartition("\n")[2])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--together", action="store_true", help="run both at the same time")
    arguments, options = parser.parse_known_args()
    checkouts = {"other": arguments.other.resolve(), "this": HERE}
    if not (checkouts["other"] / "sameloss/__init__.py").is_file():
        parser.error(f"{arguments.other} is no checkout of sameloss")

    with tempfile.TemporaryDirectory() as folder:
        outs = [f"{folder}/{name}" for name in checkouts]
        with ThreadPoolExecutor(2 if arguments.together else 1) as pool:
            other, this = pool.map(timed, checkouts.values(), outs, [options, options])
        for name, each in zip(checkouts, (other, this), strict=True):
            print(f"{name:5}  {each.wall:7.1f} s  {each.cpu:7.1f} s of CPU   {each.last_line}")
        if other.status or this.status:
            sys.exit("A run was not green, so the times do not compare.")
        wall = "" if arguments.together else f", {this.wall / other.wall:.2f} in wall time"
        print(f"this / other: {this.cpu / other.cpu:.2f} in CPU time{wall}", flush=True)
        sameloss(HERE, "diff", *outs).wait()


if __name__ == "__main__":
    main()
