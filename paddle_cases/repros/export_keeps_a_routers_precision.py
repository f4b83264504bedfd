"""save_pretrained rounds the fp32 router of a mixture of experts to bf16.

The cast is deliberate, but the rest of an fp32 model stays fp32, and the export has another loss.

Its import needs PaddleFleet, for which its case has a stand-in.
Seen on paddleformers 1.2.0, on CPU. Run:
python export_keeps_a_routers_precision.py
"""

import tempfile
from pathlib import Path

from paddleformers.transformers.qwen3_moe import modeling as qwen
from safetensors import safe_open

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
config = qwen.Qwen3MoeConfig(num_experts=2, moe_intermediate_size=2, **sizes)
with tempfile.TemporaryDirectory() as folder:
    qwen.Qwen3MoeForCausalLMDeprecated(config).save_pretrained(folder)
    with safe_open(next(Path(folder).glob("*.safetensors")), "np") as file:
        for name in ("experts.0.down_proj", "gate"):
            got = file.get_slice(f"model.layers.0.mlp.{name}.weight").get_dtype()
            assert got == "F32", f"The type of {name} in the export: {got}, expected F32."
