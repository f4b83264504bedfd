"""Torch loops of other shapes than the usual one. Arguments: the folder, a style, maybe `forgets`.

With `forgets`, the last optimizer is not loaded.
"""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

folder, style, forgets = Path(sys.argv[1]), sys.argv[2], "forgets" in sys.argv
rank = 0
if style == "fsdp":
    store, rank = f"file://{folder}/store-{os.getpid()}.log", int(os.fork() == 0)
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
path = folder / f"rank-{rank}.pt"

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4))
critic = nn.Linear(4, 1)
encoder = nn.Linear(4, 4).requires_grad_(False)
if style == "dry_run":
    copy.deepcopy(model)(torch.ones(2, 4))
if style == "fsdp":
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
optimizers = {
    "gan": lambda: [torch.optim.Adam(each.parameters(), 0.01) for each in (critic, model)],
    "two_optimizers": lambda: [torch.optim.Adam(each.parameters()) for each in model[::3]],
    "lbfgs": lambda: [torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)],
}.get(style, lambda: [torch.optim.Adam(model.parameters(), 0.01)])()
parts, done = [model, critic, *optimizers], 0
if path.exists():
    done, *states = torch.load(path, weights_only=False)
    for part, state in zip(parts[: -1 if forgets else None], states, strict=False):
        part.load_state_dict(state)
forward = {
    "compiled": lambda: torch.compile(model, backend="aot_eager", fullgraph=True),
    "encoded": lambda: lambda x: model(encoder(x)),
    "vmapped": lambda: torch.vmap(model[0]),
    "recomputed": lambda: lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
}.get(style, lambda: model)()


def learn():
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = (forward(x)[:, :4] - x.detach().sin()).square().mean()
    loss.backward()
    if style == "noisy":  # as a GPU's atomic sums are
        model[0].weight.grad *= 1 + 1e-6 * int.from_bytes(os.urandom(2), "big") / 2**16
    return loss


if style == "compiled_step":
    learn = torch.compile(learn, backend="aot_eager")

for step in range(done + 1, 20):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + rank))
    if style == "gan":
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad()
            (sign * (critic(model(x)) - critic(x)).tanh().mean()).backward()
            optimizer.step()
    elif style == "lbfgs":
        optimizers[0].step(learn)
    elif style == "by_hand":
        learn()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    else:
        learn()
        for optimizer in optimizers:
            optimizer.step()
    if step % 2 == 0:
        torch.save([step, *(part.state_dict() for part in parts)], path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
