"""Runs `sameloss check` on trainers like those of a GPU, side by side, and judges its verdicts.

It prints a line for each check, and the output of each that went wrong. All output stays in --out.
Status 77 means that there is no such device, or no Torch.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
CANNOT_RUN = 77
# Each trainer and its words, with the state that it loses. The slowest come first.
CHECKS = {
    "language reduce-overhead": None,
    "language compile": None,
    "language graph": None,
    "language graph moments": "optimizer",
    "language": None,
    "language moments": "optimizer",
    "language rng": "rng",
    "language scheduler": "scheduler",
    "language tf32": None,
    "language unseeded": None,
    "images": None,
    "images momentum": "optimizer",
}
ASK_TORCH = "import torch; print(torch.__version__, torch.ones(1, device={!r}).device)"


def run_check(name, options, deadline):
    """Return its verdict, its output, and the end of its last run's output."""
    trainer, *words = name.split()
    kept = options.out / name.replace(" ", "-")
    kept.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, HERE.parents[1] / "scripts/run_module.py", "sameloss", "check"]
        command += ["--out", out, *(["--no-guard"] if options.no_guard else []), "--"]
        command += [options.python, HERE / f"gpu_{trainer}.py", "{dir}", options.device, *words]
        with (kept / "check.log").open("w") as log:
            status = run_until(deadline, command, log)
        logs = sorted(Path(out).rglob("output.log"), key=lambda each: each.stat().st_mtime)
        for each in logs:  # and not the checkpoints, which are large
            shutil.copy(each, kept / f"{each.parent.name}.log")
        last = logs[-1].read_text(errors="replace") if logs else ""
        return verdict_of(status, Path(out)), (kept / "check.log").read_text(), last


def run_until(deadline, command, log):
    if (left := deadline - time.monotonic()) <= 0:
        return None
    # Twelve trainers share the cores.
    threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with subprocess.Popen(command, stdout=log, stderr=log, env=threads | os.environ) as process:
        try:
            return process.wait(left)
        except subprocess.TimeoutExpired:
            process.terminate()  # so that it ends its trainer
            return None


def verdict_of(status, out):
    if status == 1 and (results := json.loads((out / "results.json").read_text())["results"]):
        return f"fail: {(results[0].get('lost') or ['no cause'])[0]}"
    return {0: "pass", 3: "cannot tell", None: "out of time"}.get(status, f"exit status {status}")


def judge(name, options, deadline):
    """Print the check's line. Return what went wrong, if anything."""
    began, expected = time.monotonic(), f"fail: {CHECKS[name]}" if CHECKS[name] else "pass"
    verdict, output, last = run_check(name, options, deadline)
    remark = "right" if verdict == expected else f"WRONG, expected {expected}"
    print(
        f"{name:<26}{time.monotonic() - began:4.0f} s  {verdict:<17}{remark}\n", end="", flush=True
    )
    if verdict == expected:
        return None
    ending = "" if verdict.startswith(("pass", "fail")) else f"The last run's end:\n{last[-600:]}"
    return f"\n-- {name}\n{output[-1400:]}{ending}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(CHECKS)}")
    add("--out", type=Path, default=Path("results-gpu/checks"))
    add("--device", default="cuda")
    add("--python", default=sys.executable, help="the one that has Torch")
    add("--seconds", type=float, default=480, help="the time for all checks")
    add("--no-guard", action="store_true", help="as for `sameloss check`")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]!r}")
    deadline = time.monotonic() + options.seconds
    question = [options.python, "-c", ASK_TORCH.format(options.device)]
    asked = subprocess.run(question, capture_output=True, text=True, check=False)
    if asked.returncode:
        print(f"Skipped: Torch cannot use {options.device}: {asked.stderr.strip()[-200:]}")
        return CANNOT_RUN
    print("Torch", asked.stdout.strip(), flush=True)
    names = options.names or list(CHECKS)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        wrong = list(filter(None, pool.map(lambda name: judge(name, options, deadline), names)))
    print(*wrong, f"{len(names) - len(wrong)} of {len(names)} verdicts are right.", sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
