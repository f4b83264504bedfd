"""How long `sameloss check` takes, over its trainer's own two runs with nothing watching.

python benchmarks/check.py [torch] [paddle]

The trainer is a stack of linear layers under AdamW that saves every 4 steps. Its batch is sized for
steps of just over 100 ms, the worst case for the ratio. Times are wall time, the least of two.
"""

import importlib
import os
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
MARGIN = 1.1  # or the machine's drift takes the timed steps below 100 ms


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


def alone(framework, batch, last):
    """The time of a fresh run and of one from the first save, and that of the median step."""
    with tempfile.TemporaryDirectory() as root:
        times, steps = [], []
        for name in ("fresh", "saved"):
            Path(root, name).mkdir()
        run(__file__, "--train", framework, Path(root, "saved"), batch, SAVE_EVERY + 1)
        for name in ("fresh", "saved"):
            seconds, output = run(__file__, "--train", framework, Path(root, name), batch, last)
            times.append(seconds)
            steps += map(float, output.split())
    return sum(times), statistics.median(steps)


def checked(framework, batch, last):
    with tempfile.TemporaryDirectory() as out:
        trainer = [sys.executable, __file__, "--train", framework, "{dir}", batch, 10**6]
        return run("-m", "sameloss", "check", "--out", out, "--steps", last, "--", *trainer)[0]


def measure(framework):
    batch = 192
    while True:
        with tempfile.TemporaryDirectory() as folder:
            output = run(__file__, "--train", framework, folder, batch, 11)[1]
        if (step := statistics.median(map(float, output.split()))) >= MARGIN * STEP_SECONDS:
            break
        batch = int(batch * max(1.1, MARGIN * STEP_SECONDS / step))
    for last in (11, 40):
        rounds = [
            (*alone(framework, batch, last), checked(framework, batch, last))
            for _ in range(REPEATS)
        ]
        own, step, check = map(min, zip(*rounds, strict=True))
        print(
            f"{framework:<7}{last:>3} steps of {step * 1e3:.0f} ms: alone {own:.1f} s, "
            f"check {check:.1f} s, ratio {check / own:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
    for name in sys.argv[1:] or ("torch", "paddle"):
        measure(name)
