"""On CPU, from_pretrained leaves each weight at the address that it has in the mapped file.

MKL's product of a matrix and a vector rounds differently there than in Torch's own memory, where a
distributed checkpoint is loaded. So a resume is not exact if an expert gets only one token.
Seen on Transformers 5.27.1, on CPU. Run:
python from_pretrained_aligns_its_weights.py
"""

import tempfile

from transformers import LlamaConfig, LlamaForCausalLM

sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
with tempfile.TemporaryDirectory() as folder:
    LlamaForCausalLM(config).save_pretrained(folder)
    weights = LlamaForCausalLM.from_pretrained(folder).parameters()
    got = sorted({weight.data_ptr() % 64 for weight in weights})
assert got == [0], f"Addresses of the loaded weights, modulo 64: {got}, expected [0]."
