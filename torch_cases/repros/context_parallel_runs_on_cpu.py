"""context_parallel raises on a CPU, since it has no rule for the CPU's attention kernel.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 context_parallel_runs_on_cpu.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

torch.manual_seed(0)
x = torch.randn(1, 1, 128, 8).to(device)  # on CUDA, each rank needs a multiple of 64 tokens
whole = functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum()
with context_parallel(init_device_mesh(device.type, (2,)), buffers=[x], buffer_seq_dims=[2]):
    total = functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum()
dist.all_reduce(total)
got, right = total.item(), whole.item()
assert abs(got - right) < 1e-3, f"Sum of the attention's outputs: {got}, expected {right}."
