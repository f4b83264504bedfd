"""How many of the twenty parallelism bugs a comparison of losses misses.

It reads the losses that each trainer prints, which are those of the global batch. It gives the
largest gap of each as a share of the loss.
"""

import argparse
import importlib
import re
import sys
import tempfile
from pathlib import Path

TOLERANCES = {"128 ulps": 128 * 2.0**-23, "0.1%": 1e-3, "1%": 1e-2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("bugs", nargs="*", help="their ids (default: all)")
    options = parser.parse_args()
    steps = options.steps
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    catalogue, live, parallel = (
        importlib.import_module(f"trainers.{name}") for name in ("catalogue", "live", "parallel")
    )
    gaps = {}
    with live.Checker() as checker:
        for bug in (each for each in parallel.BUGS if each.id in (options.bugs or [each.id])):
            words = ["--losses-only", *parallel.of_bug(bug, bug.port, steps=steps + 1)]
            check = catalogue.Check(bug.id, words, "", warm=parallel.WARM[bug.framework])
            with tempfile.TemporaryDirectory() as folder:
                result, _ = checker.run(check, Path(folder))
            ours, theirs = (printed(result.logs, run) for run in ("1-original", "3-port"))
            # A pass keeps only the ends of the logs, and has compared the earlier losses itself.
            assert len(ours) == steps or (ours and result.status == "pass"), result.logs
            gaps[bug.id] = max(abs(b / a - 1) for a, b in zip(ours, theirs, strict=True))
            print(f"{bug.id}: {gaps[bug.id]:.2g}", flush=True)
    for name, tolerance in TOLERANCES.items():
        missed = [bug for bug, gap in gaps.items() if gap <= tolerance]
        print(f"within {name} in {steps} steps: {len(missed)} of {len(gaps)} ({', '.join(missed)})")


def printed(logs, run):
    text = "\n".join(log for name, log in logs.items() if name.startswith(f"{run}/"))
    return [float(each) for each in re.findall(r"^step \d+ loss (\S+)$", text, re.M)]


if __name__ == "__main__":
    main()
