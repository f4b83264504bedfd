"""Without main_grad, sharding stage 1 V2 stops training after its first step.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k v2_trains_without_main_grad
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 v2_trains_without_main_grad.py
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
fleet.init(is_collective=True, strategy=strategy)

for how in ("with", "without"):
    layer = nn.Linear(1, 1, nn.initializer.Constant(1.0), bias_attr=False)
    sgd = paddle.optimizer.SGD(1.0, layer.parameters())
    if how == "with":
        mixed.MixPrecisionLayer(layer)
        sgd = mixed.MixPrecisionOptimizer(sgd)
    sgd, got = fleet.distributed_optimizer(sgd), []
    for _ in range(3):
        layer(paddle.ones([1, 1])).sum().backward()
        sgd.step()
        sgd.clear_grad()
        got.append(1 - layer.weight.item())
    what = f"Distances after steps of 1, {how} main_grad"
    assert got == [1, 2, 3], f"{what}: {got}, expected [1, 2, 3]."
