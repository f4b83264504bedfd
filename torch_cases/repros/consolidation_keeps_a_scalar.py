"""DCP's Hugging Face consolidation turns a 0-dim tensor into 0. This needs safetensors.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 1 consolidation_keeps_a_scalar.py
"""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

if not dist.is_initialized():
    dist.init_process_group("gloo")

for consolidate in (False, True):
    loaded = {"tensor": torch.tensor(-1.0)}
    with tempfile.TemporaryDirectory() as folder:
        writer = dcp.HuggingFaceStorageWriter(
            folder, save_distributed=True, enable_consolidation=consolidate
        )
        dcp.save({"tensor": torch.tensor(2.5)}, storage_writer=writer)
        dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(folder))
    got = loaded["tensor"].item()
    what = f"A 0-dim tensor, with enable_consolidation={consolidate}"
    assert got == 2.5, f"{what}: {got}, expected 2.5."
