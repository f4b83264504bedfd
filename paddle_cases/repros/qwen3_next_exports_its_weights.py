"""Qwen3-Next's save_pretrained leaves qkv_proj and up_gate_proj fused, under Paddle's names.

Transformers then loads the export with a warning, and gives those layers random weights.

Its import needs PaddleFleet, for which its case has a stand-in.
Seen on paddleformers 1.2.0, on CPU. Run:
python qwen3_next_exports_its_weights.py
"""

import tempfile
from pathlib import Path

from paddleformers.transformers.qwen3_next import modeling as qwen
from safetensors import safe_open

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
sizes |= {"num_experts": 2, "num_experts_per_tok": 1, "layer_types": ["full_attention"]}
sizes |= {"moe_intermediate_size": 2, "shared_expert_intermediate_size": 2}
with tempfile.TemporaryDirectory() as folder:
    qwen.Qwen3NextForCausalLM(qwen.Qwen3NextConfig(**sizes)).save_pretrained(folder)
    with safe_open(next(Path(folder).glob("*.safetensors")), "np") as file:
        layers = {name.split(".")[-2] for name in list(file.keys())}
got = sorted(layers & {"qkv_proj", "up_gate_proj"})
assert not got, f"Fused weights in the export: {got}, expected none."
