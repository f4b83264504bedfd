"""On CPU, a tied model under TP that came from a distributed checkpoint cannot save another.

Its table and head share their memory, which safetensors refuses. The first save works only because
DCP copies the weights that are still views of a mapped file.
Seen on Transformers 5.27.1, on CPU. Run:
torchrun --standalone --nproc-per-node 2 tied_model_saves_after_a_load.py
"""

import tempfile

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
    LlamaForCausalLM(config).save_pretrained(f"{folders[0]}/0")
    dist.barrier()
    for number in range(2):
        plan = DistributedConfig(tp_size=2)
        model = LlamaForCausalLM.from_pretrained(f"{folders[0]}/{number}", distributed_config=plan)
        model.save_pretrained(f"{folders[0]}/{number + 1}", distributed_checkpoint=True)
        dist.barrier()
