"""A trainer whose batches come from a loader's worker processes.

Arguments: the framework, and a file in which to list what the loader has made.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from sameloss import probe

framework, listing = sys.argv[1:]
temporary = Path(tempfile.gettempdir())
# It keeps its checkpoint in the temporary folder, and reads what the user has put there.
checkpoint = temporary / f"step-{Path(os.environ['SAMELOSS_DIR']).name}"
scale = float((temporary / "staged").read_text())
first = int(checkpoint.read_text()) if checkpoint.exists() else 0
samples = [np.full(4, number, "float32") for number in range(first, 100)]

if framework == "torch":
    import torch

    loader = torch.utils.data.DataLoader(samples, num_workers=2, generator=torch.Generator())
else:
    import paddle

    loader = paddle.io.DataLoader(samples, num_workers=2)
lock = multiprocessing.get_context("spawn").Lock()  # as a loader that spawns its workers has

for step, batch in enumerate(loader, first + 1):
    pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
    made = [path for pid in pids for path in Path("/dev/shm").glob(f"{framework}_{pid}_*")]
    made += [*temporary.glob("pymp-*"), f"/dev/shm/sem.{lock._semlock.name[1:]}"]
    with open(listing, "a") as file:
        file.writelines(f"{path}\n" for path in [*made, *(f"pid {pid}" for pid in pids)])
    probe.step(step, loss=scale * float(batch.sum()), batch=batch)
    checkpoint.write_text(str(step))
