"""linear_v2 replicates the gradients of a split batch, so ShardingStage2 shards none of them.

Every CUDA build's F.linear calls it, unless FLAGS_use_legacy_linear is set. A CPU build's does not,
so this script calls the operator itself.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k linear_leaves_gradients_partial
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 linear_leaves_gradients_partial.py
"""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
for name, options in (("linear", ()), ("linear_v2", (False,))):
    layer = paddle.nn.Linear(4, 2)
    weight, bias = (dist.shard_tensor(p, mesh, [dist.Replicate()]) for p in layer.parameters())
    adamw = paddle.optimizer.AdamW(parameters=[weight, bias])
    dist.shard_optimizer(adamw, dist.ShardingStage2("x", mesh))
    batch = dist.shard_tensor(paddle.ones([2, 4]), mesh, [dist.Shard(0)])
    getattr(paddle._C_ops, name)(batch, weight, bias, *options).sum().backward()
    rows = weight.grad._local_shape[0]
    assert rows == 2, f"Rows on each rank of the gradient from {name}: {rows}, expected 2."
