"""Under a zero-bubble schedule, DDP does not average the gradients of a stage, with no error.

The split backward pass sets `.grad` by hand, so DDP's hooks never run. The replicas drift apart.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 4 zero_bubble_averages_ddp_gradients.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("pp", "dp"))
(place, replica), (pipeline, replicas) = mesh.get_coordinate(), mesh.get_all_groups()

for kind in (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleInterleavedZeroBubble):
    layers, stages = [nn.Linear(1, 1, bias=False, device=device) for _ in range(2)], []
    for number, layer in zip((place, place + 2), layers, strict=True):
        nn.init.ones_(layer.weight)
        # Given its shapes, a stage runs no pass of its own to find them.
        inputs = torch.ones(1, 1, device=device, requires_grad=number > 0)
        outputs = torch.ones(1, 1, device=device, requires_grad=True)
        module = DistributedDataParallel(layer, process_group=replicas)
        stage = pipelining.PipelineStage(module, number, 4, device, inputs, outputs, group=pipeline)
        if device.type == "cpu":  # older versions' greetings between stages fail over gloo
            stage._get_init_p2p_neighbors_ops = list
        stages.append(stage)
    x = torch.full((4, 1), 1.0 + 2 * replica, device=device)
    kind(stages, 4, lambda y, _: y.sum()).step(*[x] if place == 0 else [], target=x)
    got = [None, None]
    dist.all_gather_object(got, layers[1].weight.grad.item(), replicas)
    assert got == [2, 2], f"The replicas' gradients under {kind.__name__}: {got}, expected [2, 2]."
