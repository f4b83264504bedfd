"""YaRN ignores its factor, and takes max_position_embeddings over the original length instead.

Its warning says that it uses the explicit factor, as Transformers does. With two equal lengths,
nothing is scaled. gpt-oss shows it here, but every family has the same function.

Seen on paddleformers 1.2.0, on CPU. Run:
python yarn_takes_its_factor.py
"""

from paddleformers.transformers.gpt_oss import modeling as gpt_oss

yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
for length in (64, 16):
    settings = {"head_dim": 4, "rope_theta": 100.0, "rope_scaling": dict(yarn)}
    config = gpt_oss.GptOssConfig(max_position_embeddings=length, **settings)
    got = round(gpt_oss.GptOssRotaryEmbedding(config).inv_freq[-1].item(), 4)
    what = f"A frequency of 0.1 under a factor of 4, with a length of {length}"
    assert got == 0.025, f"{what}: {got}, expected 0.025."
