"""A flex load that reshards puts zeros in place of a flat shard that starts inside a row.

Sharding stage 1 V2 cuts its parameters so.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k flex_joins_flat_shards
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 flex_joins_flat_shards.py
"""

import tempfile

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
values, shape = paddle.arange(1, 7, dtype="float32"), (2, 3)
for cut in (3, 4):
    own = (slice(0, cut), slice(cut, 6))[dist.get_rank()]
    saved = dist.ShardedWeight("w", values[own].clone(), shape, shape, (0, 0), True, own)
    loaded = dist.ShardedWeight("w", paddle.zeros(shape), shape, shape, (0, 0))
    with tempfile.TemporaryDirectory() as folder:
        folders = []
        dist.all_gather_object(folders, folder)
        dist.save_state_dict({"w": saved}, folders[0])
        dist.load_state_dict({"w": loaded}, folders[0])
        dist.barrier()
    got, right = loaded.local_tensor.flatten().tolist(), values.tolist()
    what = f"A matrix that was saved flat, cut at {cut}, with no error"
    assert got == right, f"{what}: {got}, expected {right}."
