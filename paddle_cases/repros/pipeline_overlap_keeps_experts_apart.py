"""With sharding_comm_overlap, a pipeline ignores param.color, and averages different experts.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k pipeline_overlap_keeps_experts_apart
By itself it needs 4 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1,2,3 pipeline_overlap_keeps_experts_apart.py
"""

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

strategy = fleet.DistributedStrategy()
degrees = {"dp_degree": 1, "pp_degree": 2, "sharding_degree": 2, "ep_degree": 2}
order = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
strategy.hybrid_configs = {**degrees, "moe_sharding_degree": 1, "order": order}
strategy.hybrid_configs["sharding_configs"].split_param = True
strategy.hybrid_configs["pp_configs"].sharding_comm_overlap = True
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()

linear = LayerDesc(nn.Linear, 1, 1, nn.initializer.Constant(1.0), bias_attr=False)
layers = PipelineLayer([linear] * 2, topology=groups.topology(), loss_fn=lambda y, _: y.sum())
(expert,) = layers.parameters()
expert.color = {"color": "moe_expert", "group": groups.get_moe_sharding_parallel_group()}
expert.no_sync = True
mixed.MixPrecisionLayer(layers)
sgd = fleet.distributed_optimizer(mixed.MixPrecisionOptimizer(paddle.optimizer.SGD(1.0, [expert])))
x = paddle.full([1, 1], 1.0 + 2 * groups.get_expert_parallel_group().rank)
fleet.distributed_model(layers).train_batch([x, x], sgd)
steps = []
dist.all_gather_object(steps, 1 - expert.item())
got = steps[:2]  # those of the first stage
assert got == [1, 3], f"Steps of two experts with gradients 1 and 3: {got}, expected [1, 3]."
