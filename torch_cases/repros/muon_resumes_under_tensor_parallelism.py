"""Muon resumes inexactly on a split table: its momentum is saved whole, but loaded sharded.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 muon_resumes_under_tensor_parallelism.py
"""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, init_device_mesh, parallel

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh, jobs = init_device_mesh(device.type, (2,)), []
for _ in range(2):
    torch.manual_seed(0)
    table = torch.nn.Embedding(32, 8).to(device)
    parallel.parallelize_module(table, mesh, parallel.RowwiseParallel(input_layouts=Replicate()))
    jobs.append((table, torch.optim.Muon(table.parameters(), lr=0.1)))


def step(table, muon):
    table(torch.arange(32, device=device)).square().sum().backward()
    muon.step()
    muon.zero_grad()
    return table.weight.full_tensor()


step(*jobs[0])
with tempfile.TemporaryDirectory() as own:
    dist.broadcast_object_list(folders := [own])
    dcp.save(dict(enumerate(get_state_dict(*jobs[0]))), checkpoint_id=folders[0])
    state = dict(enumerate(get_state_dict(*jobs[1])))
    dcp.load(state, checkpoint_id=folders[0])
    set_state_dict(*jobs[1], model_state_dict=state[0], optim_state_dict=state[1])
    same = torch.equal(step(*jobs[0]), step(*jobs[1]))
assert same, "Whether the step after a resume gives the same weights: False, expected True."
