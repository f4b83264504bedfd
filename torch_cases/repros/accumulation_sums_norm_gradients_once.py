"""Under Transformers' TP, each backward pass sums the whole `grad` of q_norm and k_norm again.

So with gradient accumulation, earlier micro-batches count several times.
Seen on Transformers 5.27.1, on CPU. Run:
torchrun --standalone --nproc-per-node 2 accumulation_sums_norm_gradients_once.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers.distributed.tensor_parallel import apply_tensor_parallelism
from transformers.models.qwen3.configuration_qwen3 import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

model = torch.nn.ModuleDict({"q_norm": Qwen3RMSNorm(1, eps=0)}).to(device)
model.config, model._mesh_manager = Qwen3Config(), None
plan = {"q_norm": Qwen3Config.base_model_tp_plan["layers.*.self_attn.q_norm"]}
apply_tensor_parallelism(model, init_device_mesh(device.type, (2,)), plan)
for _ in range(2):  # each rank adds 1 in each micro-batch
    model.q_norm(torch.ones(1, device=device)).sum().backward()
got = model.q_norm.weight.grad.item()
assert got == 4, f"Gradient of q_norm after two micro-batches on two ranks: {got}, expected 4."
