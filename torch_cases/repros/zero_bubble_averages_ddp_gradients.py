"""Under a zero-bubble schedule, DDP does not average the gradients of a stage, with no error.

The split backward pass sets `.grad` by hand, so DDP's hooks never run. The replicas drift apart.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 zero_bubble_averages_ddp_gradients.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
alone, _ = dist.new_subgroups(1)  # each replica is a pipeline of two stages on one rank

for kind in (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleInterleavedZeroBubble):
    layers, stages = [nn.Linear(1, 1, bias=False, device=device) for _ in range(2)], []
    for number, layer in enumerate(layers):
        nn.init.ones_(layer.weight)
        # Given its shapes, a stage runs no pass of its own to find them.
        inputs = torch.ones(1, 1, device=device, requires_grad=number > 0)
        outputs = torch.ones(1, 1, device=device, requires_grad=True)
        module = DistributedDataParallel(layer)
        stages.append(
            pipelining.PipelineStage(module, number, 2, device, inputs, outputs, group=alone)
        )
        stages[-1]._get_init_p2p_neighbors_ops = list  # older versions would greet themselves
    x = torch.full((2, 1), 1.0 + 2 * dist.get_rank(), device=device)
    kind(stages, 2, lambda y, _: y.sum()).step(x, target=x)
    got = [None, None]
    dist.all_gather_object(got, layers[1].weight.grad.item())
    assert got == [2, 2], f"The replicas' gradients under {kind.__name__}: {got}, expected [2, 2]."
