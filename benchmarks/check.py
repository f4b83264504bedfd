"""How long `sameloss check` takes, over its trainer's own two runs with nothing watching.

python benchmarks/check.py [torch] [paddle]

The trainer is a stack of linear layers under AdamW that saves every 4 steps. Its batch is sized for
steps of about 100 ms, since quicker steps give a higher ratio. Times are wall time, the least of
two. A check that starts the trainer more than twice is still set against two runs.
"""

import importlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
WIDTH, LAYERS, STEP_SECONDS, REPEATS = 512, 16, 0.1, 2
SAVE_EVERY = 4
TOLERANCE, TRIES = 0.05, 5  # in sizing the batch


def train(framework, folder, batch, last):
    """It leaves as a kill would, with no time to tidy up."""
    lib, path = importlib.import_module(framework), Path(folder, "state")
    is_torch = framework == "torch"
    (lib.manual_seed if is_torch else lib.seed)(0)
    model = lib.nn.Sequential(*(lib.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    if is_torch:
        optimizer = lib.optim.AdamW(model.parameters(), 1e-4)
    else:
        optimizer = lib.optimizer.AdamW(1e-4, parameters=model.parameters())
    inputs, done = lib.rand([batch, WIDTH]), 0
    if path.exists():
        saved = lib.load(str(path))
        done = saved["step"]
        for name, part in (("model", model), ("optimizer", optimizer)):
            (part.load_state_dict if is_torch else part.set_state_dict)(saved[name])
    for step in range(done + 1, last + 1):
        began = time.monotonic()
        (model(inputs) - step % 3).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad() if is_torch else optimizer.clear_grad()
        print(time.monotonic() - began, flush=True)
        if step % SAVE_EVERY == 0 and step < last:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            lib.save(state | {"step": step}, str(path))
    os._exit(0)


def run(*words):
    began, words = time.monotonic(), [sys.executable, *map(str, words)]
    done = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    return time.monotonic() - began, done.stdout


def sized_batch(framework):
    """Find the batch that gives steps of about 100 ms on this machine."""
    batch = 128
    for _ in range(TRIES):
        with tempfile.TemporaryDirectory() as folder:
            output = run(__file__, "--train", framework, folder, batch, 7)[1]
        ratio = STEP_SECONDS / statistics.median(map(float, output.split()))
        if abs(ratio - 1) <= TOLERANCE:
            break
        batch = max(1, round(batch * ratio))
    return batch


def alone(framework, batch, last, first_save):
    """The time of a fresh run and of one from the first save, and that of the median step."""
    with tempfile.TemporaryDirectory() as fresh, tempfile.TemporaryDirectory() as saved:
        shutil.copytree(first_save, saved, dirs_exist_ok=True)
        times, steps = [], []
        for folder in (fresh, saved):
            seconds, output = run(__file__, "--train", framework, folder, batch, last)
            times.append(seconds)
            steps += map(float, output.split())
    return sum(times), statistics.median(steps)


def starts_in(output):
    """Count the trainer's starts, by the line that `check` prints at the end of each."""
    return len(re.findall(r"(?m)^\S.* steps? \d+( to \d+)?(, .*)?$", output))


def checked(framework, batch, last):
    with tempfile.TemporaryDirectory() as out:
        trainer = [sys.executable, __file__, "--train", framework, "{dir}", batch, 10**6]
        check = ["-m", "sameloss", "check", "--out", out, "--steps", last]
        seconds, output = run(*check, "--", *trainer)
    return seconds, starts_in(output)


def measure(framework, first_save):
    batch = sized_batch(framework)
    run(__file__, "--train", framework, first_save, batch, SAVE_EVERY + 1)
    for last in (11, 40):
        rounds = [
            (*alone(framework, batch, last, first_save), *checked(framework, batch, last))
            for _ in range(REPEATS)
        ]
        own, step, check, starts = map(min, zip(*rounds, strict=True))
        print(
            f"{framework:<7}{last:>3} steps of {step * 1e3:.0f} ms: alone {own:.1f} s, "
            f"check {check:.1f} s with {starts} starts, ratio {check / own:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
    for name in sys.argv[1:] or ("torch", "paddle"):
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, scratch)
