"""From 3.3, Paddle cannot load a layer's flex checkpoint that 3.2.2 saved.

3.2.2 wrote each parameter's shape as a list, and the loader now hashes it. So that one version is
enough, this script makes that one change to a checkpoint of its own.

Seen on Paddle 3.3.0 and 3.3.1, on CPU. Run:
python flex_loads_an_older_checkpoint.py
"""

import tempfile

import paddle
import paddle.distributed as dist

layer = paddle.nn.Linear(2, 2)
with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict(layer.sharded_state_dict(), folder)
    dist.load_state_dict(layer.sharded_state_dict(), folder)

    metadata = paddle.load(f"{folder}/0.metadata")
    for (shard,) in metadata.state_dict_metadata.values():
        vars(shard)["local_shape"] = list(shard.local_shape)
    paddle.save(metadata, f"{folder}/0.metadata")
    dist.load_state_dict(layer.sharded_state_dict(), folder)
