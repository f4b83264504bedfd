"""A flex load takes a wrong value from a shard in which one bit is flipped. It should raise.

Seen on Paddle 3.3.1, on CPU. Run:
python flipped_bit_is_refused.py
"""

import shutil
import tempfile
from pathlib import Path

import paddle
import paddle.distributed as dist

saved = paddle.arange(1, 65, dtype="float32")


def wrong_values(folder):
    state = {"weight": paddle.zeros([64])}
    dist.load_state_dict(state, folder)
    return int((state["weight"].numpy() != saved.numpy()).sum())


with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict({"weight": saved}, f"{folder}/whole")
    wrong = wrong_values(f"{folder}/whole")
    assert wrong == 0, f"Wrong values loaded from a whole shard: {wrong}, expected 0."
    (shard,) = Path(shutil.copytree(f"{folder}/whole", f"{folder}/damaged")).glob("*.distcp")
    content = bytearray(shard.read_bytes())
    content[content.index(saved.numpy().tobytes())] ^= 1
    shard.write_bytes(content)
    try:
        wrong = wrong_values(f"{folder}/damaged")
    except Exception as refusal:
        print("Refused, which is right:", refusal)
assert wrong == 0, f"Wrong values loaded from a damaged shard, with no error: {wrong}, expected 0."
