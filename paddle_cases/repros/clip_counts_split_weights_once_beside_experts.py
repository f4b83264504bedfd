r"""With an ep_degree, a global clip counts a tensor-parallel weight once for each sharding rank.

Seen on Paddle 3.3.1 over a CPU bridge:
sameloss run -k clip_counts_split_weights_once_beside_experts
By itself it needs 4 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1,2,3 \
    clip_counts_split_weights_once_beside_experts.py
"""

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

strategy = fleet.DistributedStrategy()
degrees = {"dp_degree": 1, "mp_degree": 2, "sharding_degree": 2, "ep_degree": 4}
order = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
strategy.hybrid_configs = {**degrees, "moe_sharding_degree": 1, "order": order}
strategy.hybrid_configs["sharding_configs"].split_param = True
fleet.init(is_collective=True, strategy=strategy)

for by_axis in (True, False):
    layer = ColumnParallelLinear(1, 2, has_bias=False, gather_output=False)
    layer.weight.set_value(paddle.ones([1, 1]))
    mixed.MixPrecisionLayer(layer)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    sgd = paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip)
    sgd = fleet.distributed_optimizer(mixed.MixPrecisionOptimizer(sgd))
    sgd._grad_clip.split_norm_comm = by_axis
    layer(paddle.ones([1, 1])).sum().backward()
    sgd.step()
    length = round(2**0.5 * (1 - layer.weight.item()), 4)  # both elements move alike
    what = f"Length of a step clipped to 1, with split_norm_comm={by_axis}"
    assert length == 1, f"{what}: {length}, expected 1."
