"""`inspect` and `diff` over a plain read with a CRC-32 of the same bytes.

    python benchmarks/inspection.py [GB...]        default: 1 and 10

Each library saves matrices of 64 MiB, and then all of them slightly changed, which is the slowest
case for `diff`. Every figure is of a whole process, with its start, and is the best of three. Time
is CPU time: each has one thread, and a disk's waits would hide the difference between them.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

FORMATS = ("torch.save", "safetensors bf16", "dcp", "paddle.save", "flex")


def write(kind, gigabytes, *folders):
    import numpy as np

    is_half = "bf16" in kind
    matrix = np.random.default_rng(0).standard_normal((4096 << is_half, 4096), "float32")
    count = round(float(gigabytes) * 1e9 / 2**26)
    if kind in ("paddle.save", "flex"):
        import paddle

        # One tensor under all names, since a save alone takes twice the file's size in memory.
        state = dict.fromkeys(
            (f"layers.{n}.weight" for n in range(count)), paddle.to_tensor(matrix)
        )
        save = {
            "paddle.save": lambda at: paddle.save(state, f"{at}/model.pdparams"),
            "flex": lambda at: paddle.distributed.save_state_dict(state, at),
        }[kind]
    else:
        import safetensors.torch
        import torch
        import torch.distributed.checkpoint as dcp

        tensor = torch.from_numpy(matrix).to(torch.bfloat16 if is_half else torch.float32)
        state = {f"layers.{n}.weight": tensor.clone() for n in range(count)}
        save = {
            "torch.save": lambda at: torch.save(state, f"{at}/model.pt"),
            "safetensors bf16": lambda at: safetensors.torch.save_file(
                state, f"{at}/model.safetensors"
            ),
            "dcp": lambda at: dcp.save(state, checkpoint_id=at, no_dist=True),
        }[kind]
    for folder in folders:
        os.mkdir(folder)
        save(folder)
        for each in {id(each): each for each in state.values()}.values():
            each[:] = each * 1.01


def plain_read(*folders):
    for path in (path for folder in folders for path in Path(folder).iterdir()):
        with path.open("rb", buffering=0) as file:
            crc = 0
            while block := file.read(1 << 19):
                crc = zlib.crc32(block, crc)


def measure(*arguments, status=0):
    """CPU seconds and peak megabytes."""
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, code, used = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(code)
    assert child.returncode == status, arguments
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1000


def main(sizes):
    print("format            GB  command  seconds  plain read  ratio  peak MB")
    for gigabytes, kind in ((size, kind) for size in sizes for kind in FORMATS):
        with tempfile.TemporaryDirectory() as folder:
            both = f"{folder}/old", f"{folder}/new"
            if shutil.disk_usage(folder).free < 2.1e9 * float(gigabytes):
                sys.exit(f"{folder} has no room for two checkpoints of {gigabytes} GB")
            measure("-W", "ignore", __file__, "write", kind, gigabytes, *both)
            for command, paths, status in (("inspect", both[1:], 0), ("diff", both, 1)):
                rounds = [
                    (
                        measure(__file__, "plain_read", *paths),
                        measure("-m", "sameloss", command, *paths, status=status),
                    )
                    for _ in range(3)
                ]
                (plain, _), (ours, peak) = map(min, zip(*rounds, strict=True))
                print(
                    f"{kind:16} {gigabytes:>3}  {command:7} {ours:8.2f} {plain:11.2f}",
                    f"{ours / plain:6.2f} {peak:8.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] in (["write"], ["plain_read"]):
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        main(sys.argv[1:] or ["1", "10"])
