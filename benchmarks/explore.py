"""How many scenarios `explore` runs in a minute, and how many pairs of features they meet.

    python benchmarks/explore.py
    python benchmarks/explore.py --scenarios 40 --seed 3

It runs a fixed number of scenarios, so the pairs do not depend on the machine. The times include
the imports, the drawing, the judging and any shrinking. The pace by CPU time is that of cores that
do nothing else. To compare, it counts what is drawn with no regard to cost, and runs none of that.
"""

import argparse
import itertools
import os
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.explore.building import scenario_of
from sameloss.suite.explore.cost import cost
from sameloss.suite.explore.drawing import THRIFT, draws, pairs
from sameloss.suite.explore.features import describe
from sameloss.suite.explore.search import Search
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import Settings

CORES = len(os.sched_getaffinity(0))


def cpu_seconds():
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def show_drawn(title, search, count, thrift):
    drawn = list(itertools.islice(draws(search.seed, FRAMEWORKS, search.build, thrift), count))
    met = {pair for choices in drawn for pair in pairs(choices)}
    widths = Counter(max(p.layout.world for p in scenario_of("drawn", c).phases) for c in drawn)
    print(f"{title}: {count} scenarios meet {len(met)} pairs of features")
    print(f"  estimated cost {sum(map(cost, drawn)):.0f}; by ranks {dict(sorted(widths.items()))}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--scenarios", type=int, default=120, help="how many to run")
    parser.add_argument("--at-any-cost", type=int, default=40, help="how many to compare with")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    count, statuses = arguments.scenarios, {}

    def report(result):
        statuses[result.id] = result.status

    began, cpu_before = time.monotonic(), cpu_seconds()
    with (
        tempfile.TemporaryDirectory() as out,
        Runner(Settings(device="cpu"), FRAMEWORKS, Path(out)) as runner,
    ):
        runner.require_what_was_asked_for(all_frameworks=True)
        search = Search(runner, list(FRAMEWORKS), arguments.seed, Path(out), report)
        search.run(lambda started: started < count)
        wall, counting_began = time.monotonic() - began, time.process_time()
        show_drawn("at any cost", search, arguments.at_any_cost, thrift=0)
        show_drawn("explore", search, count, THRIFT)
        counting = time.process_time() - counting_began
    cpu = cpu_seconds() - cpu_before - counting  # the ranks count only once the runner is closed
    print(dict(Counter(statuses.values())))
    for finding in search.findings:
        print(f"found: {describe(finding.choices)}: {' '.join(finding.symptom)}")
    print(f"wall {wall:6.0f} s: {60 * count / wall:.1f} scenarios a minute")
    print(f"CPU  {cpu:6.0f} s: {60 * CORES * count / cpu:.1f} a minute on {CORES} cores")


if __name__ == "__main__":
    main()
