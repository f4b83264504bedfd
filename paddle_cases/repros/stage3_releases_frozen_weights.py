"""Sharding stage 3 gathers a frozen weight for the backward pass, and never releases it.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k stage3_releases_frozen_weights
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 stage3_releases_frozen_weights.py
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel

fleet.init(is_collective=True)
trained, frozen = nn.Linear(1, 1, bias_attr=False), nn.Linear(1, 1, bias_attr=False)
frozen.weight.trainable = False
sgd = paddle.optimizer.SGD(1.0, trained.parameters())
layers = nn.Sequential(trained, frozen)
model, sgd, _ = group_sharded_parallel(layers, sgd, "p_g_os", segment_size=0)
model(paddle.ones([1, 1])).sum().backward()
sgd.step()
for what, layer in (("trained", trained), ("frozen", frozen)):
    got = layer.weight._is_initialized()
    assert not got, f"Every rank has all of a {what} weight after a step: {got}, expected False."
