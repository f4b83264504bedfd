"""If an aoa_config copies one saved tensor to two, a flex load fills only the second.

A tied token table is loaded so into a model whose output layer has a weight of its own.

Seen on Paddle 3.3.1, on CPU. Run:
python aoa_copies_to_two_tensors.py
"""

import tempfile

import paddle
import paddle.distributed as dist

state = {name: dist.ShardedWeight(name, paddle.zeros([1]), (1,), (1,), (0,)) for name in "ab"}
with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict({"table": paddle.ones([1])}, folder)
    dist.load_state_dict(state, folder, aoa_config={"aoa_statements": ["table -> a", "table -> b"]})
got = [each.local_tensor.item() for each in state.values()]
assert got == [1, 1], f"Two tensors loaded from one, with no error: {got}, expected [1.0, 1.0]."
