"""Under ShardingStage2, each rank keeps the whole gradient of a tied weight. That costs memory.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k stage2_shards_a_tied_gradient
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 stage2_shards_a_tied_gradient.py
"""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
for what in ("an untied", "a tied"):
    layer = paddle.nn.Linear(4, 1, bias_attr=False)
    table = dist.shard_tensor(layer.weight, mesh, [dist.Replicate()])
    dist.shard_optimizer(paddle.optimizer.AdamW(parameters=[table]), dist.ShardingStage2("x", mesh))
    tokens = dist.shard_tensor(paddle.zeros([2, 1], "int64"), mesh, [dist.Shard(0)])
    output = paddle.nn.functional.embedding(tokens, table)
    if what == "a tied":
        output = paddle.matmul(output, table, transpose_y=True)
    output.sum().backward()
    rows = table.grad._local_shape[0]
    assert rows == 2, f"Rows on each rank of {what} table's gradient: {rows}, expected 2."
