"""How far right runs stay under the bounds of a baseline, seed by seed.

Each trainer is recorded with this Python. It is then checked with other thread counts, instruction
sets and frameworks, and with each `--python` that is given, which needs only Torch and NumPy.
"""

import argparse
import importlib
import os
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

PAIR = "tests/trainers/same_start.py"
ENCODER = "examples/ports/torch_encoder.py"
# Each has the arguments of the recorded run, and those of right variants.
TRAINERS = {
    "fp32": (f"{PAIR} torch seed={{}}", f"{PAIR} paddle seed={{}}"),
    "relu": (f"{PAIR} torch relu seed={{}}", f"{PAIR} paddle relu seed={{}}"),
    "bf16": (f"{PAIR} torch bf16 seed={{}}", f"{PAIR} torch bf16 other_order seed={{}}"),
    "encoder": (f"{ENCODER} --seed {{}} --last 9999",),
    "decoder": ("tests/trainers/parallel_bugs/torch_train.py one --seed {} --steps 99",),
}
SETTINGS = {
    "4 threads": {"OMP_NUM_THREADS": "4"},
    "no AVX": {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "MKL_CBWR": "COMPATIBLE",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
    },
    "AVX2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
    },
}


def variants(name, seed, options):
    """Yield each one's label, its command, and whether a forked Python can run it."""
    own, *others = (each.format(seed).split() for each in TRAINERS[name])
    for words in others:
        yield " ".join(words[1:-1]), ["python", *words], True
    for label, variables in SETTINGS.items() if seed <= options.cold_seeds else ():
        settings = [f"{variable}={value}" for variable, value in variables.items()]
        yield label, ["env", *settings, sys.executable, *own], False
    for python in options.python if seed <= options.cold_seeds else ():
        yield Path(python).parents[1].name, [python, *own], False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", default=list(TRAINERS), help=", ".join(TRAINERS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument(
        "--cold-seeds", type=int, default=1, help="for those that need a new Python"
    )
    parser.add_argument("--python", action="append", default=[], type=os.path.abspath)
    options, alarms = parser.parse_args(), 0
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    helpers, live = (importlib.import_module(f"trainers.{n}") for n in ("baselines", "live"))
    with live.Checker() as checker, tempfile.TemporaryDirectory() as folder:
        baselines = helpers.Baselines(checker, folder)
        for name in options.trainers:
            results = defaultdict(list)
            for seed in range(1, options.seeds + 1):
                recorded = ["python", *TRAINERS[name][0].format(seed).split()]
                for label, command, is_warm in variants(name, seed, options):
                    words = ["--baseline", baselines.file(recorded), "--", *command]
                    result = baselines.run(words, helpers.BOTH if is_warm else "")
                    results[label].append(result)
                    if result.status != "pass":
                        alarms += 1
                        print(f"{name}, {label}, seed {seed}: {helpers.text(result)}")
            for label, own in results.items():
                verdicts = Counter(each.message.partition(".")[0].lower() for each in own)
                said = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
                worst = max((each.closest for each in own if each.closest), key=lambda d: d.ratio)
                at = f"{worst.ratio:.2f} of a bound ({worst.key}, step {worst.step})"
                print(f"{name}, {label}: {said}; at most {at}", flush=True)
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main())
