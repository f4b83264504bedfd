"""Ring attention raises on CUDA in fp32, unless each rank has a multiple of 64 tokens.

The memory-efficient kernel pads its log-sum-exp to a multiple of 32 queries, and the ring merges it
as if it had no padding. Meta tensors get the shapes of that kernel, so this needs no GPU.

Seen on Torch 2.13.0, on meta tensors. It has not run on a real GPU. Run:
torchrun --standalone --nproc-per-node 2 ring_attention_takes_any_length.py
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor.experimental._context_parallel import _attention

if not dist.is_initialized():
    dist.init_process_group("gloo")

kernel = torch.ops.aten._scaled_dot_product_efficient_attention
for tokens in (64, 4):
    x = torch.empty(1, 1, tokens, 8, device="meta")
    output, *_ = _attention._templated_ring_attention(
        dist.group.WORLD, 2, kernel, x, x, x, True, attn_bias=None, compute_log_sumexp=True
    )
    assert output.shape == x.shape, f"The output's shape: {output.shape}, expected {x.shape}."
