"""Sharding stage 2 gets the accumulated gradients of a layer under to_static wrong.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k stage2_reduces_compiled_gradients
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 stage2_reduces_compiled_gradients.py
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel

fleet.init(is_collective=True)
for how in ("eager", "compiled"):
    one = nn.initializer.Constant(1.0)
    layers = nn.Sequential(nn.Linear(1, 1, one, False), nn.Linear(1, 1, one, False))
    if how == "compiled":
        paddle.jit.to_static(layers[1], backend=None, full_graph=True)
    sgd = paddle.optimizer.SGD(1.0, layers.parameters())
    model, sgd, _ = group_sharded_parallel(layers, sgd, "os_g")
    for _ in range(2):
        model(paddle.full([1, 1], 1.0 + 2 * fleet.worker_index())).sum().backward()
    sgd.step()
    got = [1 - layer.weight.item() for layer in layers]
    assert got == [4, 4], f"Steps after two mean gradients of 2, {how}: {got}, expected [4, 4]."
