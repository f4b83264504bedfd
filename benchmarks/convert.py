"""Time and peak memory of `convert`, beside a plain copy and the libraries' own converters.

    python benchmarks/convert.py [GB...] [--deepspeed PYTHON] [--repeats N]     default: 1 and 10

A third of each checkpoint is weights, in matrices of 64 MiB, and the rest is Adam's moments. Two
ranks save the DCP and the ZeRO files. ZeRO needs a Python with DeepSpeed, which the script
test_formats.sh sets up. The plain copy computes each file's SHA-256 and syncs it, as `convert`
does. The libraries' converters do neither. Each figure is of a whole process, and is the best of
the repeats.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests", "DS_ACCELERATOR": "cpu"}
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
WIDTH = 4096
SLOTS = ("exp_avg", "exp_avg_sq")


def layers(gigabytes):
    return range(max(1, round(float(gigabytes) * 1e9 / (12 * WIDTH**2))))


def save_dcp(rank, folder, gigabytes):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    matrix = DTensor.from_local(torch.rand(WIDTH // 2, WIDTH), mesh, [Shard(0)])
    weights = {f"layers.{n}.weight": matrix for n in layers(gigabytes)}
    state = {name: dict.fromkeys(SLOTS, matrix) | {"step": torch.ones(())} for name in weights}
    dcp.save({"model": weights, "optimizer": {"state": state}}, checkpoint_id=folder)
    dist.destroy_process_group()


def write_dcp(folder, gigabytes):
    import torch.multiprocessing

    torch.multiprocessing.start_processes(save_dcp, (folder, gigabytes), 2, start_method="fork")


def write_paddle(folder, gigabytes):
    """Every matrix of these must be transposed."""
    import paddle

    model = paddle.nn.LayerList(paddle.nn.Linear(WIDTH, WIDTH) for _ in layers(gigabytes))
    paddle.save(model.state_dict(), f"{folder}/model.pdparams")
    names, matrix = [layer.weight.name for layer in model], model[0].weight
    del model
    state = {f"{name}_moment{n}_0": matrix for name in names for n in (1, 2)}
    state |= {f"{name}_beta{n}_pow_acc_0": paddle.ones([1]) / 2 for name in names for n in (1, 2)}
    paddle.save(state, f"{folder}/model.pdopt")


def plain_copy(source, target):
    Path(target).mkdir()
    for number, path in enumerate(filter(Path.is_file, Path(source).rglob("*"))):
        digest = hashlib.sha256()
        with path.open("rb") as reader, Path(target, str(number)).open("wb") as writer:
            while block := reader.read(1 << 20):
                digest.update(block)
                writer.write(block)
            writer.flush()
            os.fsync(writer.fileno())


def here(function, *arguments):
    return [sys.executable, __file__, "--call", function.__name__, *arguments]


def measure(command, target):
    """Return the seconds and the megabytes."""
    os.sync()  # or it would wait for what the last one wrote
    started = time.perf_counter()
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{command} failed:\n{errors.decode()[-2000:]}")
    shutil.rmtree(target) if target.is_dir() else target.unlink()
    return seconds, usage.ru_maxrss / 1000


def ways(kind, source, target, deepspeed):
    convert = [sys.executable, "-m", "sameloss", "convert", source, target]
    found = {"plain copy": here(plain_copy, source, target), "convert": convert}
    if kind == "dcp":
        module = "torch.distributed.checkpoint.format_utils"
        found["dcp_to_torch_save"] = [sys.executable, "-m", module, "dcp_to_torch", source, target]
    if kind == "zero":
        found["convert --to safetensors"] = [*convert, "--to", "safetensors"]
        found["zero_to_fp32.py"] = [deepspeed, source / "zero_to_fp32.py", source, target]
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sizes", nargs="*", default=["1", "10"], metavar="GB")
    parser.add_argument("--deepspeed", metavar="PYTHON")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--call", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        globals()[arguments.call[0]](*arguments.call[1:])
        return
    writers = {"dcp": here(write_dcp), "paddle": here(write_paddle)}
    if arguments.deepspeed:
        writers["zero"] = [arguments.deepspeed, ROOT / "tests/writers/large_zero.py"]
    print(f"{'format':7} {'GB':>5}  {'':25} seconds  over the copy  peak MB")
    for size in arguments.sizes:
        for kind, writer in writers.items():
            with tempfile.TemporaryDirectory() as folder:
                source, target = Path(folder, "source"), Path(folder, "target")
                source.mkdir()
                subprocess.run(
                    [*writer, source, size], env=ENVIRONMENT, check=True, capture_output=True
                )
                stored = sum(each.stat().st_size for each in source.rglob("*")) / 1e9
                commands = ways(kind, source, target, arguments.deepspeed)
                rounds = [
                    [measure(each, target) for each in commands.values()]
                    for _ in range(arguments.repeats)
                ]
                best = list(map(min, zip(*rounds, strict=True)))
                for name, (seconds, peak) in zip(commands, best, strict=True):
                    print(
                        f"{kind:7} {stored:5.1f}  {name:25} {seconds:7.1f}",
                        f"{seconds / best[0][0]:14.2f} {peak:8.0f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
