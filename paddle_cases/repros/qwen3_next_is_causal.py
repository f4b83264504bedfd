"""With eager attention and no row indices, Qwen3-Next lets each token attend to later ones.

Its model never makes a causal mask, and drops the attention_mask that it is given.

Its import needs PaddleFleet, for which its case has a stand-in.
Seen on paddleformers 1.2.0, on CPU. Run:
python qwen3_next_is_causal.py
"""

import paddle
from paddleformers.transformers.qwen3_next import modeling as qwen

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
sizes |= {"num_experts": 2, "num_experts_per_tok": 1, "layer_types": ["full_attention"]}
sizes |= {"moe_intermediate_size": 2, "shared_expert_intermediate_size": 2}
model = qwen.Qwen3NextModel(qwen.Qwen3NextConfig(**sizes))
tokens = paddle.to_tensor([[1, 2], [1, 3]])
rows = {"attn_mask_startend_row_indices": paddle.full([2, 1, 2, 1], 2, "int32")}
for what, mask in {"with row indices": rows, "with no mask": {}}.items():
    one, other = model(tokens, **mask).last_hidden_state[:, 0]
    got = (one - other).abs().max().item()
    assert got < 1e-5, f"Effect of a token on the one before it, {what}: {got:.2g}, expected 0."
