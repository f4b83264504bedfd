"""How the cost of `sameloss check` grows at ten times the tensors, the steps and the ranks.

python benchmarks/check_growth.py

The trainer has tiny tensors and one file for each rank, so that the cost is that of the count. The
cost is the CPU time of a check, less that of the same two runs with nothing watching.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from check import ENVIRONMENT, SAVE_EVERY

BASE = {"tensors": 200, "steps": 30, "ranks": 1}


def train(folder, tensors, steps, ranks):
    import torch
    import torch._dynamo  # an optimizer would import it in each rank

    rank = next((rank for rank in range(1, ranks) if os.fork() == 0), 0)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(4) for _ in range(tensors // 2)))
    optimizer, done = torch.optim.AdamW(model.parameters(), foreach=True), 0
    if (path := Path(folder, f"{rank}.pt")).exists():
        done, *states = torch.load(path)
        for part, state in zip((model, optimizer), states, strict=True):
            part.load_state_dict(state)
    for step in range(done + 1, steps + 1):
        (model(torch.arange(4.0) ** 2 + step)[step % 4]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0 and step < steps:
            torch.save([step, model.state_dict(), optimizer.state_dict()], path)
    for _ in range(0 if rank else ranks - 1):
        os.wait()
    os._exit(0)


def cpu_time(*words):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    subprocess.run(
        [sys.executable, *map(str, words)], env=ENVIRONMENT, capture_output=True, check=True
    )
    return used() - before


def cost(tensors, steps, ranks):
    def trainer(folder, last):
        return __file__, "--train", folder, tensors, last, ranks

    with tempfile.TemporaryDirectory() as fresh, tempfile.TemporaryDirectory() as saved:
        cpu_time(*trainer(saved, SAVE_EVERY + 1))
        alone = sum(cpu_time(*trainer(folder, steps)) for folder in (fresh, saved))
        check = ["-m", "sameloss", "check", "--out", Path(fresh, "out"), "--steps", steps, "--"]
        return cpu_time(*check, sys.executable, *trainer("{dir}", 10**6)) - alone


def main():
    base = cost(**BASE)
    print(f"{BASE}: {base:.1f} s", flush=True)
    for name, count in BASE.items():
        more = cost(**BASE | {name: 10 * count})
        print(f"ten times the {name}: {more:.1f} s, {more / base:.1f} times as much", flush=True)


if __name__ == "__main__":
    train(sys.argv[2], *map(int, sys.argv[3:])) if sys.argv[1:2] == ["--train"] else main()
