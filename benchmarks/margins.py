"""How far clean runs stay under their bounds, and how far a small fault goes over, seed by seed.

Run it beside other work to see that load raises no false alarm.
"""

import argparse
import os
from collections import defaultdict
from dataclasses import replace

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from sameloss.suite.run import catalogue
from sameloss.suite.run.runner import Runner
from sameloss.suite.selftest.trials import trials
from sameloss.suite.settings import Settings

CASES = [
    "TestParity.test_two_stages",
    "TestResume.test_mid_epoch",
    "TestHandover.test_*_1_1_1_to_*",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", dest="patterns", action="append")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    clean = catalogue.select(arguments.patterns or [f"*{pattern}*" for pattern in CASES])
    planted = [t.planted(0) for t in trials("quick") if "1e_4" in t.id and not arguments.patterns]
    ratios, alarms, missed, runs = defaultdict(list), 0, 0, 0
    with Runner(Settings.from_environment(), [], None) as runner:
        for seed in range(1, arguments.seeds + 1):
            cases = [
                replace(case, scenario=case.scenario.bound(seed=seed)) for case in clean + planted
            ]
            for result in runner.run(cases):
                if result.id in (case.id for case in planted):
                    missed += result.status != "fail"
                    ratios[result.id] += [each.ratio for each in result.differences[:1]]
                elif result.status != "skip":
                    runs, alarms = runs + 1, alarms + result.red
                    if result.closest and result.status != "known":
                        ratios[result.id].append(result.closest.ratio)
                    if result.red or result.status == "fixed":  # a known bug shows on every seed
                        print(
                            f"{result.status.upper()}, seed {seed}: {result.id}\n{result.message}",
                            flush=True,
                        )
            print(f"seed {seed}: {alarms} false alarms in {runs} runs so far", flush=True)
    print("gap / bound:  least    most")
    for name, values in ratios.items():
        if values:
            print(f"{min(values):19.2f} {max(values):7.2f}  {name}")
    print(
        f"{alarms} false alarms in {runs} runs;",
        f"{missed} of {len(planted) * arguments.seeds} faults missed",
    )


if __name__ == "__main__":
    main()
