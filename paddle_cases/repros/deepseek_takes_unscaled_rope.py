"""DeepSeek-V3 cannot be built without rope_scaling, although that is its configuration's default.

Its import needs PaddleFleet, for which its case has a stand-in.
Seen on paddleformers 1.2.0, on CPU. Run:
python deepseek_takes_unscaled_rope.py
"""

from paddleformers.transformers.deepseek_v3 import modeling as deepseek

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "q_lora_rank": 4, "kv_lora_rank": 4, "fuse_rms_norm": False}
for scaling in ({"rope_type": "yarn", "factor": 2.0}, None):
    deepseek.DeepseekV3Model(deepseek.DeepseekV3Config(rope_scaling=scaling, **sizes))
