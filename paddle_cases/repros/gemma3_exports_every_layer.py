"""Gemma 3's save_pretrained splits up_gate_proj only in layer 0. The others keep Paddle's name.

Transformers then loads the export with a warning, and gives those layers random weights.

Seen on paddleformers 1.2.0, on CPU. Run:
python gemma3_exports_every_layer.py
"""

import tempfile
from pathlib import Path

from paddleformers.transformers.gemma3_text import modeling as gemma
from safetensors.numpy import load_file

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
with tempfile.TemporaryDirectory() as folder:
    gemma.Gemma3ForCausalLM(gemma.Gemma3TextConfig(**sizes)).save_pretrained(folder)
    names = load_file(next(Path(folder).glob("*.safetensors")))
right = ["down_proj", "gate_proj", "up_proj"]
for layer in range(2):
    got = sorted(name.split(".")[-2] for name in names if f".{layer}.mlp." in name)
    assert got == right, f"The exported MLP of layer {layer}: {got}, expected {right}."
