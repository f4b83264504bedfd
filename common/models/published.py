"""The settings of published models that both libraries have. A new family is one more row.

Each row is the model's `config.json`, in its own spelling and at its real size, without the keys
that only describe its files. sameloss makes it tiny when it runs.
"""

from typing import Any

# fmt: off
CONFIGS: tuple[dict[str, Any], ...] = (
    # Llama 3.1 8B
    {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
     "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
     "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "max_position_embeddings": 131072,
     "rope_theta": 500000.0,
     "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
                      "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}},
    # ERNIE 4.5 0.3B
    {"model_type": "ernie4_5", "vocab_size": 103424, "hidden_size": 1024, "head_dim": 128,
     "intermediate_size": 3072, "num_hidden_layers": 18, "num_attention_heads": 16,
     "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "tie_word_embeddings": True,
     "use_bias": False, "max_position_embeddings": 131072, "rope_theta": 500000.0},
    # Qwen2.5 0.5B
    {"model_type": "qwen2", "vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864,
     "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2,
     "rms_norm_eps": 1e-6, "tie_word_embeddings": True, "max_position_embeddings": 32768,
     "rope_theta": 1000000.0, "use_sliding_window": False, "sliding_window": 32768,
     "max_window_layers": 24},
    # Phi-3 mini 4k
    {"model_type": "phi3", "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
     "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
     "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "max_position_embeddings": 4096,
     "original_max_position_embeddings": 4096, "rope_theta": 10000.0, "sliding_window": 2047},
    # Gemma 3 1B
    {"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152, "head_dim": 256,
     "intermediate_size": 6912, "num_hidden_layers": 26, "num_attention_heads": 4,
     "num_key_value_heads": 1, "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh",
     "query_pre_attn_scalar": 256, "max_position_embeddings": 32768, "rope_theta": 1000000.0,
     "rope_local_base_freq": 10000.0, "sliding_window": 512, "sliding_window_pattern": 6},
    # gpt-oss 20B
    {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "head_dim": 64,
     "intermediate_size": 2880, "num_hidden_layers": 24, "num_attention_heads": 64,
     "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 4,
     "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "attention_bias": True,
     "swiglu_limit": 7.0, "max_position_embeddings": 131072, "rope_theta": 150000.0,
     "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
                      "truncate": False, "original_max_position_embeddings": 4096},
     "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 12},
    # Qwen3 30B-A3B
    {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128,
     "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 48,
     "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128,
     "num_experts_per_tok": 8, "norm_topk_prob": True, "rms_norm_eps": 1e-6,
     "tie_word_embeddings": False, "max_position_embeddings": 40960, "rope_theta": 1000000.0},
)
# fmt: on
BY_TYPE = {config["model_type"]: config for config in CONFIGS}
