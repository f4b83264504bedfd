"""The time of `check --against` on several ranks, over that of the same runs with no check.

The original is one process, and the port has two ranks under torchrun. The model is a Transformer
encoder of 5 million parameters, under AdamW with clipping. The runs with no check are the six that
a check needs: three of the original, one of the port, and a single step of each.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time

from check import ENVIRONMENT, starts_in

VOCABULARY, WIDTH, LAYERS, BATCH, LENGTH = 4000, 256, 4, 8, 64
LAYOUTS = ("ddp", "fsdp")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def train(layout, steps):
    import torch
    from torch import nn

    rank, world = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    torch.manual_seed(0)
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        for _ in range(LAYERS)
    ]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    if world > 1:
        torch.distributed.init_process_group("gloo")
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for each in (*blocks, model):
            fully_shard(each, mesh=torch.distributed.init_device_mesh("cpu", (world,)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(steps):
        random = torch.Generator().manual_seed(step)
        rows = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=random).chunk(world)[rank]
        logits = model(rows[:, :-1]).flatten(0, 1)
        nn.functional.cross_entropy(logits, rows[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    os._exit(0)  # a checked run is killed, and has no shutdown either


def command(layout, steps):
    launcher = [] if layout == "one" else [*TORCHRUN, "--nproc-per-node", "2"]
    return [sys.executable, *launcher, __file__, "--train", layout, "--steps", str(steps)]


def run(words):
    variables = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    started = time.monotonic()
    done = subprocess.run(words, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - started, done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS, help=", ".join(LAYOUTS))
    parser.add_argument("--steps", type=int, default=11)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train, options.steps)
    steps = options.steps
    original = 3 * run(command("one", steps))[0] + run(command("one", 1))[0]
    for layout in options.layouts:
        alone = original + run(command(layout, steps))[0] + run(command(layout, 1))[0]
        with tempfile.TemporaryDirectory() as out:
            check = [sys.executable, "-m", "sameloss", "check", "--out", out, "--steps", str(steps)]
            check += ["--same-start", "--against", shlex.join(command(layout, steps + 1))]
            checked, output = run([*check, "--", *command("one", steps + 1)])
        print(
            f"{layout}: alone {alone:.1f} s, check {checked:.1f} s "
            f"with {starts_in(output)} starts, ratio {checked / alone:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
