"""What the two Llama trainers share. See docs/sharded-handover.md."""

import numpy as np

BATCH, LENGTH, VOCABULARY = 12, 16, 96
RATE, DECAY = 1e-3, 0.1
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "use_cache": False,
}


def tokens(step):
    """Rows of token ids that count up in small steps, and the token that follows each."""
    random = np.random.default_rng(step)
    starts = random.integers(VOCABULARY, size=(BATCH, 1))
    rows = (starts + random.integers(3, size=(BATCH, LENGTH + 1)).cumsum(1)) % VOCABULARY
    return rows[:, :-1].copy(), rows[:, 1:].copy()
