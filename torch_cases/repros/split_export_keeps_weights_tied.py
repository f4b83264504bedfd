"""Under Transformers' TP, save_pretrained writes a tied table twice: lm_head.weight is extra.

Seen on Transformers 5.27.1, on CPU. Run:
torchrun --standalone --nproc-per-node 2 split_export_keeps_weights_tied.py
"""

import tempfile
from pathlib import Path

import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

if not dist.is_initialized():
    dist.init_process_group("gloo")

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
config = LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
with tempfile.TemporaryDirectory() as own:
    folders = [own]
    dist.broadcast_object_list(folders)
    whole, split = Path(folders[0], "whole"), Path(folders[0], "split")
    LlamaForCausalLM(config).save_pretrained(whole)
    dist.barrier()
    plan = DistributedConfig(tp_size=2)
    LlamaForCausalLM.from_pretrained(whole, distributed_config=plan).save_pretrained(split)
    dist.barrier()
    got = [b"lm_head" in (each / "model.safetensors").read_bytes() for each in (whole, split)]
    dist.barrier()
what = "Whether an export has lm_head, without and with TP"
assert got == [False, False], f"{what}: {got}, expected [False, False]."
