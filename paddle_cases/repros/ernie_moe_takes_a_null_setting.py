"""ERNIE 4.5's mixture of experts raises on the null that Transformers 5.27 saves for one setting.

Seen on paddleformers 1.2.0, on CPU. Run:
python ernie_moe_takes_a_null_setting.py
"""

from paddleformers.transformers.ernie4_5_moe import modeling as ernie

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8, "moe_group": "dummy"}
for count in (0, None):
    ernie.Ernie4_5_MoeModel(ernie.Ernie4_5_MoeConfig(num_nextn_predict_layers=count, **sizes))
