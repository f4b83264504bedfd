"""DCP's Hugging Face consolidation raises on an integer tensor. This needs safetensors.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 1 consolidation_takes_integers.py
"""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

if not dist.is_initialized():
    dist.init_process_group("gloo")

for consolidate in (False, True):
    loaded = {"tensor": torch.tensor([-1, -1])}
    with tempfile.TemporaryDirectory() as folder:
        writer = dcp.HuggingFaceStorageWriter(
            folder, save_distributed=True, enable_consolidation=consolidate
        )
        dcp.save({"tensor": torch.tensor([1, 2])}, storage_writer=writer)
        dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(folder))
    got = loaded["tensor"].tolist()
    what = f"An integer tensor, with enable_consolidation={consolidate}"
    assert got == [1, 2], f"{what}: {got}, expected [1, 2]."
