"""In its first step, sharding stage 1 V2 does not sum the gradients over the sep ranks.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k v2_sums_the_first_step_over_sep
By itself it needs 4 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1,2,3 v2_sums_the_first_step_over_sep.py
"""

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2, "sep_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
fleet.init(is_collective=True, strategy=strategy)
sep_rank = fleet.get_hybrid_communicate_group().get_sep_parallel_rank()

layer = nn.Linear(1, 1, nn.initializer.Constant(1.0), bias_attr=False)
mixed.MixPrecisionLayer(layer)
sgd = mixed.MixPrecisionOptimizer(paddle.optimizer.SGD(1.0, layer.parameters()))
sgd, steps = fleet.distributed_optimizer(sgd), {"First": [], "Second": []}
for by_rank in steps.values():
    before = layer.weight.item()
    layer(paddle.full([1, 1], 1.0 + sep_rank)).sum().backward()
    sgd.step()
    sgd.clear_grad()
    dist.all_gather_object(by_rank, before - layer.weight.item())
for which in ("Second", "First"):
    what, right = f"{which} steps of sep ranks with gradients 1 and 2", [3] * 4
    assert steps[which] == right, f"{what}: {steps[which]}, expected {right}."
