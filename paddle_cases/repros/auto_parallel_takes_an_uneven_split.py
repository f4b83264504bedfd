r"""Auto-parallel's matmul raises in its backward pass if the shards of its weight differ in size.

An output layer has such a weight if it is tied to a table of an odd number of tokens.

Seen on Paddle 3.3.1, on CPU. Run:
CUDA_VISIBLE_DEVICES=-1,-1 PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch \
    --nproc_per_node 2 auto_parallel_takes_an_uneven_split.py
"""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
for tokens in (4, 5):
    layer = paddle.nn.Linear(tokens, 1, bias_attr=False)
    table = dist.shard_tensor(layer.weight, mesh, [dist.Shard(0)])
    x = dist.shard_tensor(paddle.ones([1, 1]), mesh, [dist.Replicate()], stop_gradient=False)
    paddle.matmul(x, table, transpose_y=True).sum().backward()
    got, right = table.grad.numpy().flatten().tolist(), [1] * tokens
    assert got == right, f"Gradient of a table of {tokens} rows: {got}, expected {right}."
