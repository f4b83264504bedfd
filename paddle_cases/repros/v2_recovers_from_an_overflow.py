"""In a skipped step, a clip puts NaN in the padding of stage 1 V2's gradients, where it stays.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k v2_recovers_from_an_overflow
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 v2_recovers_from_an_overflow.py
"""

import math

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
fleet.init(is_collective=True, strategy=strategy)

for how, clip in (("without", None), ("with", nn.ClipGradByGlobalNorm(2.0))):
    layer = nn.Linear(1, 1, nn.initializer.Constant(1.0), bias_attr=False)
    mixed.MixPrecisionLayer(layer)
    adam = paddle.optimizer.Adam(1.0, parameters=layer.parameters(), grad_clip=clip)
    optimizer = fleet.distributed_optimizer(mixed.MixPrecisionOptimizer(adam))
    for gradient in (math.nan, 1.0):
        layer(paddle.full([1, 1], gradient)).sum().backward()
        # A loss scaler tells the optimizer to skip a step in just this way.
        adam._set_auxiliary_var("found_inf", paddle.to_tensor([math.isnan(gradient)]))
        optimizer.step()
        optimizer.clear_grad()
    got = round(1 - layer.weight.item(), 4)
    assert got == 1, f"A step of 1 after a skipped one, {how} a clip: {got}, expected 1."
