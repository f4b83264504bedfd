"""How far right ports stay under the bounds of `check --against`, seed by seed.

Paddle has few bf16 kernels for the CPU, so that pair is Torch against Torch, with the attention
computed in two ways. The mixed pair has Torch in bf16 and Paddle in float32. The pairs on
ranks are the right twins of tests/trainers/parallel_bugs, each against one process.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

PAIR = "tests/trainers/port_pair.py"
PAIRS = {
    "fp32": (PAIR, "torch seed={}", "paddle seed={}"),
    "relu": (PAIR, "torch relu seed={}", "paddle relu seed={}"),
    "bf16": (PAIR, "torch bf16 seed={}", "torch bf16 other_order seed={}"),
    "mixed": (PAIR, "torch bf16 seed={}", "paddle seed={}"),
    "encoder": ("examples/ports/{}_encoder.py", "--seed {} --last 9999", "--last 9999"),
}
RANKS = {"ranks-fp32": [], "ranks-bf16": ["--bf16"]}


def module(name):
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    return importlib.import_module(f"trainers.{name}")


def checks(name, options):
    """Yield the label, the arguments and the imports of each check."""
    ports, parallel = module("ports"), module("parallel")
    twins = list(parallel.twins().items())
    for seed in range(1, options.seeds + 1):
        if name in PAIRS:
            script, *sides = PAIRS[name]
            words = [side.format(seed) for side in sides]
            more = "--same-start", "--steps", options.steps
            yield f"seed {seed}", ports.arguments(script, *words, *more), ports.BOTH
            continue
        count = min(options.layouts or len(twins), len(twins))
        for layout, bug in (
            twins[at % len(twins)] for at in range(seed * count, (seed + 1) * count)
        ):
            more = ["--seed", str(seed), *RANKS[name]]
            words = parallel.of_bug(bug, bug.twin, *more, steps=options.steps)
            yield f"{layout}, seed {seed}", words, parallel.WARM[bug.framework]


def results_of(listed):
    results, kind = {}, module("catalogue").Check
    with module("live").Checker() as checker:
        for label, words, warm in listed:
            with tempfile.TemporaryDirectory() as folder:
                results[label], _ = checker.run(kind(label, words, "", warm=warm), Path(folder))
            if results[label].status != "pass":
                print(f"{label}: {results[label].message}", flush=True)
    return results


def margins(name, options):
    """Return the number of false alarms."""
    results = results_of(checks(name, options))
    passed = {label: each for label, each in results.items() if each.status == "pass"}
    if passed:
        label = max(passed, key=lambda each: passed[each].closest.ratio)
        worst = passed[label].closest
        judged = sorted(each.gaps[0].steps[-1] for each in passed.values() if each.gaps)
        print(
            f"{name}: {len(passed)} of {len(results)} pass, at most {worst.ratio:.2f} of a bound "
            f"({worst.key}, step {worst.step}, {label}); {len(judged)} compare losses, up to "
            f"steps {judged[0]} to {judged[-1]}",
            flush=True,
        )
    return len(results) - len(passed)


def main():
    parser, names = argparse.ArgumentParser(description=__doc__), [*PAIRS, *RANKS]
    parser.add_argument("pairs", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=11)
    parser.add_argument("--layouts", type=int, help="for each seed, in turn (default: all)")
    options = parser.parse_args()
    return bool(sum(margins(name, options) for name in options.pairs))


if __name__ == "__main__":
    sys.exit(main())
