"""Time and peak memory of `convert`, at about 100 MB and at ten times that.

The baseline is a plain copy that computes a SHA-256 of each file and syncs it. Each figure is
the best of three, in a process of its own. Memory is what the work adds to that process's peak.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sameloss.common.checkpoint.convert import convert, locate


def plain_copy(source, target):
    target.mkdir()
    for path in locate(source).iterdir():
        digest = hashlib.sha256()
        with path.open("rb") as reader, (target / path.name).open("wb") as writer:
            while block := reader.read(1 << 20):
                digest.update(block)
                writer.write(block)
            writer.flush()
            os.fsync(writer.fileno())


def peak_megabytes():
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure_here(way, source, target):
    before, started = peak_megabytes(), time.perf_counter()
    {"convert": convert, "copy": plain_copy}[way](Path(source), Path(target))
    print(json.dumps([time.perf_counter() - started, peak_megabytes() - before]))
    shutil.rmtree(target)


def measure(way, source, target):
    command = [sys.executable, __file__, way, source, target]
    return min(json.loads(subprocess.check_output(command)) for _ in range(3))


def main():
    from sameloss import Layout, Phase, Recipe, Save, Scenario
    from sameloss.common.spec.phase import Call
    from sameloss.common.spec.scenario import Case, Holds
    from sameloss.suite.run.runner import Runner
    from sameloss.suite.settings import Settings

    print("format  size MB  largest tensor MB  convert s  copy s  ratio  peak MB")
    with (
        tempfile.TemporaryDirectory() as folder,
        Runner(Settings(device="cpu"), [], Path(folder), True) as runner,
    ):
        for kind, framework in (("dcp", "torch"), ("flex", "paddle")):
            for layers in (2, 20):
                recipe = Recipe().with_model(hidden=592, layers=layers)
                actions = (Save(reshardable=True), Call("builtins:repr"))
                phase = Phase(Layout(2, 2, 1), recipe, actions, framework=framework, watch="losses")
                result = runner.result(Case("saved", Scenario("saved", [Holds(phase)])))
                if result.status != "pass":
                    sys.exit(result.explanation)
                source = next(Path(result.folder).glob("*/checkpoints"))
                size = sum(path.stat().st_size for path in locate(source).iterdir()) / 1e6
                seconds, peak = measure("convert", source, f"{folder}/out")
                copy, _ = measure("copy", source, f"{folder}/out")
                largest = 16 * recipe.model.hidden**2 / 1e6
                print(
                    f"{kind:6} {size:8.0f} {largest:18.1f} {seconds:10.2f} {copy:7.2f}",
                    f"{seconds / copy:6.2f} {peak:8.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    measure_here(*sys.argv[1:]) if sys.argv[1:] else main()
