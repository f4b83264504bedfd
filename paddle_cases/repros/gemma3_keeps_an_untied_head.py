"""With tie_word_embeddings=False, Gemma 3's from_pretrained puts the token table into the head.

Its save_pretrained leaves the head out too, so the script adds that to the file.

Seen on paddleformers 1.2.0, on CPU. Run:
python gemma3_keeps_an_untied_head.py
"""

import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddleformers.transformers.gemma3_text import modeling as gemma
from safetensors.numpy import load_file, save_file

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
model = gemma.Gemma3ForCausalLM(gemma.Gemma3TextConfig(tie_word_embeddings=False, **sizes))
model.model.embed_tokens.weight.set_value(paddle.ones([16, 8]))
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    (file,) = Path(folder).glob("*.safetensors")
    save_file(load_file(file) | {"lm_head.weight": np.full((16, 8), 2, np.float32)}, file)
    loaded = gemma.Gemma3ForCausalLM.from_pretrained(folder, dtype="float32")
got = loaded.lm_head.weight.mean().item()
assert got == 2, f"An untied head after a load with no error: {got}, expected 2.0."
