"""A flex load of a safetensors file raises on an int64 tensor.

Seen on Paddle 3.3.1, on CPU. Run:
python safetensors_load_takes_int64.py
"""

import tempfile

import paddle
import paddle.distributed as dist

for dtype in ("int16", "int64"):
    state = {"ids": paddle.zeros([2], dtype)}
    with tempfile.TemporaryDirectory() as folder:
        paddle.save({"ids": paddle.ones([2], dtype)}, f"{folder}/ids.safetensors", safetensors=True)
        dist.load_state_dict(state, folder, safetensors=True)
    got = state["ids"].tolist()
    assert got == [1, 1], f"A tensor of {dtype}: {got}, expected [1, 1]."
