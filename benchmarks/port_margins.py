"""How far right ports stay under the bounds of `check --against`, seed by seed.

Paddle has few bf16 kernels for the CPU, so that pair is Torch against Torch, with the attention
computed in two ways. The mixed pair has Torch in bf16 and Paddle in float32.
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=list(PAIRS), help=", ".join(PAIRS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=11)
    options, alarms = parser.parse_args(), 0
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    catalogue, live, ports = (
        importlib.import_module(f"trainers.{n}") for n in ("catalogue", "live", "ports")
    )
    for name in options.pairs:
        script, *sides = PAIRS[name]
        results = {}
        with live.Checker() as checker, tempfile.TemporaryDirectory() as folder:
            for seed in range(1, options.seeds + 1):
                words = [side.format(seed) for side in sides]
                words = ports.arguments(script, *words, "--same-start", "--steps", options.steps)
                check = catalogue.Check(name, words, "pass", warm=ports.BOTH)
                results[seed], _ = checker.run(check, Path(folder, str(seed)))
        passed = [each for each in results.values() if each.status == "pass"]
        alarms += len(results) - len(passed)
        for seed, result in results.items():
            if result.status != "pass":
                print(f"{name}, seed {seed}: {result.message}")
        if passed:
            worst = max((each.closest for each in passed), key=lambda each: each.ratio)
            judged = sorted(each.gaps[0].steps[-1] for each in passed)
            print(
                f"{name}: {len(passed)} of {len(results)} pass, at most {worst.ratio:.2f} of a "
                f"bound ({worst.key}, step {worst.step}); losses compared up to steps "
                f"{judged[0]} to {judged[-1]}",
                flush=True,
            )
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
