"""A zero-bubble schedule raises if a stage's output or the loss is a view, as `to_local()` gives.

The split backward pass frees the graph with `detach_()`, which no view allows. So these schedules
cannot train with `loss_parallel`, whose loss is a DTensor.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 zero_bubble_takes_a_view.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank = dist.get_rank()

for kind in (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleInterleavedZeroBubble):
    layers, stages = [nn.Linear(1, 1, bias=False, device=device) for _ in range(2)], []
    for number, layer in zip((rank, rank + 2), layers, strict=True):
        nn.init.ones_(layer.weight)
        inputs = torch.ones(1, 1, device=device, requires_grad=number > 0)
        outputs = torch.ones(1, 1, device=device, requires_grad=True)
        stages.append(pipelining.PipelineStage(layer, number, 4, device, inputs, outputs))
        if device.type == "cpu":  # older versions' greetings between stages fail over gloo
            stages[-1]._get_init_p2p_neighbors_ops = list
    x = torch.ones(4, 1, device=device)
    try:
        kind(stages, 4, lambda y, _: y.view(())).step(*[x] if rank == 0 else [], target=x)
    except RuntimeError as error:
        raise RuntimeError(f"{kind.__name__}: {error.__cause__ or error}") from error
    got = layers[1].weight.grad.item()
    assert got == 1, f"The gradient under {kind.__name__}: {got}, expected 1."
