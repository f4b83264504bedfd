"""What `probe.step` costs: outside `check`, and inside it against one plain read of the state.

python benchmarks/probe.py [torch] [paddle]

Times are CPU time on one thread, the least of several. The state is float32 parameters with
AdamW's two moments. A read is NumPy's maximum over each tensor's own memory.
"""

import importlib
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path[0] = str(ROOT)
MILLIONS, WIDTH, REPEATS, CALLS = (10, 100), 1000, 7, 1_000_000
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def outside():
    from sameloss import probe

    call = "probe.step(1, loss=x, model=x, optimizer=x, scheduler=x, batch=x)"
    names = {"probe": probe, "x": object()}
    best = min(timeit.repeat(call, timer=time.process_time, number=CALLS, globals=names))
    print(f"outside check: {best / CALLS * 1e6:.2f} µs a call")


def trained(framework, layers):
    """A model, its optimizer after one update, and all their tensors."""
    lib = importlib.import_module(framework)
    model = lib.nn.Sequential(*(lib.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    model(lib.ones([1, WIDTH])).sum().backward()
    if framework == "torch":
        optimizer = lib.optim.AdamW(model.parameters())
        optimizer.step()
        slots = optimizer.state.values()
    else:
        optimizer = lib.optimizer.AdamW(parameters=model.parameters())
        optimizer.step()
        slots = optimizer._accumulators.values()
    return model, optimizer, [*model.parameters(), *(t for slot in slots for t in slot.values())]


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def inside(framework, millions, folder):
    from sameloss.suite.check.probe.hashing import memory_of
    from sameloss.suite.check.probe.log import VARIABLE, ProbePlan

    os.environ[VARIABLE] = str(ProbePlan(Path(folder), CALLS))
    from sameloss import probe

    model, optimizer, tensors = trained(framework, millions)
    arrays = [memory_of(tensor) for tensor in tensors]
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, reads, probes = megabytes("VmRSS"), [], []
    for step in range(REPEATS):
        start = time.process_time()
        for array in arrays:
            array.max()
        reads.append(time.process_time() - start)
        start = time.process_time()
        probe.step(step, loss=1.0, model=model, optimizer=optimizer)
        probes.append(time.process_time() - start)
    print(
        f"{framework:<7}{millions:>4} M parameters: read {min(reads) * 1e3:6.1f} ms, probe "
        f"{min(probes) * 1e3:6.1f} ms, ratio {min(probes) / min(reads):.2f}, "
        f"peak memory +{megabytes('VmHWM') - before:.1f} MB"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        inside(sys.argv[2], int(sys.argv[3]), sys.argv[4])
        sys.exit()
    outside()
    for framework in sys.argv[1:] or ("torch", "paddle"):
        for millions in MILLIONS:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, "--inside", framework, str(millions), folder]
                subprocess.run(command, env=os.environ | ONE_THREAD, check=True)
