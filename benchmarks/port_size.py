"""The time, memory and disk that `check --against --same-start` takes for 100 million parameters.

The model is an embedding of 32,000 by 1,024, and 64 linear layers of that width, under AdamW.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

VOCABULARY, WIDTH, LAYERS, STEPS = 32_000, 1024, 64, 4


def train(name):
    framework = __import__(name)
    nn, is_torch = framework.nn, name == "torch"
    (framework.manual_seed if is_torch else framework.seed)(0)
    blocks = [nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks)
    if is_torch:
        optimizer = framework.optim.AdamW(model.parameters(), 1e-4)
    else:
        optimizer = framework.optimizer.AdamW(1e-4, parameters=model.parameters())
    for step in range(STEPS):
        tokens = np.random.RandomState(step).randint(VOCABULARY, size=(2, 32))
        (
            model((framework.tensor if is_torch else framework.to_tensor)(tokens)) ** 2
        ).mean().backward()
        optimizer.step()
        optimizer.zero_grad() if is_torch else optimizer.clear_grad()


def measure(label, command, folder):
    """Sample the largest resident size of each kind of process, and the size of the folder."""
    started, peaks, disk = time.monotonic(), {}, 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            for each in (process, *process.children(recursive=True)):
                words = each.cmdline()
                kind = "check" if "check" in words else words[-1] if words else "check"
                peaks[kind] = max(peaks.get(kind, 0), each.memory_info().rss)
            disk = max(disk, sum(file.stat().st_size for file in folder.rglob("*")))
        time.sleep(0.05)
    print(process.stdout.read(), end="")
    memory = ", ".join(f"{kind} {peak / 1e9:.2f} GB" for kind, peak in peaks.items())
    print(f"{label}: {time.monotonic() - started:.0f} s, {memory}, disk {disk / 1e9:.2f} GB")
    return process.returncode


def main():
    original, port = ([sys.executable, __file__, name] for name in ("torch", "paddle"))
    with tempfile.TemporaryDirectory() as out:
        for command in (original, port):
            measure("alone", command, Path(out))
        check = [sys.executable, "-m", "sameloss", "check", "--out", out, "--steps", str(STEPS)]
        check += ["--same-start", "--against", shlex.join(port), "--", *original]
        return measure("checked", check, Path(out))


if __name__ == "__main__":
    sys.exit(train(sys.argv[1]) if sys.argv[1:] else main())
