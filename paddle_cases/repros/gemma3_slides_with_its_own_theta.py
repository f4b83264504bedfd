"""Gemma 3 turns its sliding layers by rope_theta, and never reads rope_local_base_freq.

rope_theta is meant only for the full layers, so here it should change nothing.

Seen on paddleformers 1.2.0, on CPU. Run:
python gemma3_slides_with_its_own_theta.py
"""

import paddle
from paddleformers.transformers.gemma3_text import modeling as gemma

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
sizes |= {"layer_types": ["sliding_attention"], "query_pre_attn_scalar": 1}
tokens, losses = paddle.arange(1, 9)[None], []
for theta in (10.0, 10.0, 1e6):
    paddle.seed(0)
    config = gemma.Gemma3TextConfig(rope_theta=theta, rope_local_base_freq=10.0, **sizes)
    model = gemma.Gemma3ForCausalLM(config)
    losses.append(model(tokens, labels=tokens, return_dict=True).loss.item())
    got, right = losses[-1], losses[0]
    assert got == right, f"A sliding layer's loss with a theta of {theta}: {got}, expected {right}."
