"""Without a pad_token_id in its config.json, as in Llama 3.1, a Llama reads token 0 as zeros.

LlamaConfig's default is 0, and Paddle's embedding hides that row. An export then writes the 0 too.

Seen on paddleformers 1.2.0, on CPU. Run:
python no_token_is_padding_by_default.py
"""

import paddle
from paddleformers.transformers.llama import modeling as llama

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 1}
for what, setting in {
    "with a null pad_token_id": {"pad_token_id": None},
    "without one": {},
}.items():
    table = llama.LlamaModel(llama.LlamaConfig.from_dict(sizes | setting)).embed_tokens
    table.weight.set_value(paddle.ones_like(table.weight))
    got = table(paddle.to_tensor([0])).mean().item()
    assert got == 1, f"Token 0 of a table of ones, {what}: {got}, expected 1.0."
