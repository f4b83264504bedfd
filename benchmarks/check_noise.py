"""Repeats `sameloss check` on trainers that never repeat themselves, and counts wrong verdicts.

python benchmarks/check_noise.py [REPEATS]

The trainers are those of tests/trainers/noisy.py: with noisy kernels, with no seed, and with both.
Each is checked as it is, and with its moments, its generator or its scheduler lost.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from trainers.live import Checker
from trainers.resumes import NOISES, NOISY, of_table

MISTAKES = ("", "moments", "rng", "schedule")


def main(repeats):
    wanted = {f"{noise} {mistake}".strip() for noise in NOISES for mistake in MISTAKES}
    checks = list(of_table("noisy", [row for row in NOISY if row[0] in wanted and not row[1]]))
    totals = Counter()
    with Checker() as checker:
        for check in checks:
            wrong, starts, nearest = 0, 0, 0.0
            for _ in range(repeats):
                with tempfile.TemporaryDirectory() as folder:
                    result, runs = checker.run(check, Path(folder))
                wrong += (result.status, list(result.lost)) != (check.status, check.lost)
                starts += len(runs)
                if result.status == "pass" and result.closest:
                    nearest = max(nearest, result.closest.ratio)
            totals.update({check.status: repeats, f"wrong {check.status}": wrong})
            print(
                f"{check.name:<36}wrong {wrong} of {repeats}, {starts / repeats:.1f} starts, "
                f"largest gap {nearest:.2f} of its bound",
                flush=True,
            )
    print(
        f"False alarms: {totals['wrong pass']} of {totals['pass']}. "
        f"Misses or wrong causes: {totals['wrong fail']} of {totals['fail']}."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
