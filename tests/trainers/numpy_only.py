"""A trainer that starts in a moment, for testing what `check` does with processes.

Arguments: any of the quirks that the code below looks for, and `--dir=FOLDER`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from sameloss import probe

quirks = dict(word.partition("=")[::2] for word in sys.argv[1:])
checkpoint = Path(quirks.get("--dir") or os.environ["SAMELOSS_DIR"]) / "checkpoint.json"
if "link" in quirks:  # it saves to other storage
    storage, link = Path(quirks["link"], checkpoint.parent.name), checkpoint.with_name("scratch")
    storage.mkdir(exist_ok=True)
    if not link.exists():
        link.symlink_to(storage)
    checkpoint = link / checkpoint.name
first = int(quirks.get("first", 1))

if "pids" in quirks:
    sleep = [sys.executable, "-c", "import time; time.sleep(900)"]
    stray = subprocess.Popen(sleep, start_new_session=True)
    with open(quirks["pids"], "a") as file:
        file.write(f"{os.getpid()} {stray.pid}\n")
if "hang" in quirks:
    print("waiting for the data")
    time.sleep(900)

state = {"step": first, "weight": 0.0, "velocity": 0.0}
if checkpoint.exists() and "never_loads" not in quirks:
    if "load_fails" in quirks:
        sys.exit("the checkpoint has no <key> 'model'")
    state = json.loads(checkpoint.read_text())
    state["velocity"] *= "no_velocity" not in quirks

for step in range(state["step"], first + int(quirks.get("steps", 10**9))):
    batch = np.random.default_rng(None if "unseeded" in quirks else step - first).normal(1, 1, 4)
    error = state["weight"] - batch
    state["velocity"] = 0.9 * state["velocity"] + error.mean()
    state["weight"] -= float(quirks.get("rate", 0.1)) * state["velocity"]
    loss = None if "no_loss" in quirks else float((error**2).mean())
    if "no_probe" not in quirks:
        probe.step(step % int(quirks.get("epoch", 10**9)), loss=loss, batch=batch)
    if "logs" in quirks:
        with checkpoint.with_name("progress.txt").open("a") as file:
            print(step, loss, file=file)
    if step == 3 and "exports" in quirks:
        np.save(quirks["exports"], batch)
    if step % 4 == 3 and "never_saves" not in quirks:
        target = checkpoint.with_name("draft") if "drafts" in quirks else checkpoint
        target.write_text(json.dumps(state | {"step": step + 1}))
        if "drafts" in quirks:
            target.replace(checkpoint)
