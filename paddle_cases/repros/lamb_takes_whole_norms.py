"""Under tensor parallelism, Lamb takes its trust ratio from one shard, and not the whole weight.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k lamb_takes_whole_norms
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 lamb_takes_whole_norms.py
"""

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear


def steps(layer, start, wrap):
    layer.weight.set_value(paddle.to_tensor([start]))
    lamb = wrap(paddle.optimizer.Lamb(0.2, 0.0, parameters=layer.parameters(), always_adapt=True))
    layer(paddle.ones([1, 1])).sum().backward()
    lamb.step()
    return [round(a - b, 4) for a, b in zip(start, layer.weight.tolist()[0], strict=True)]


strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

right = [0.7071, 0.7071]  # the direction is [1, 1], so the trust ratio is 5 / sqrt(2)
got = steps(paddle.nn.Linear(1, 2, bias_attr=False), [3.0, 4.0], lambda lamb: lamb)
assert got == right, f"LAMB's steps for a whole weight: {got}, expected {right}."
split, got = ColumnParallelLinear(1, 2, has_bias=False, gather_output=False), []
dist.all_gather_object(got, *steps(split, [3.0 + dist.get_rank()], fleet.distributed_optimizer))
what = "LAMB's steps for a weight that is split over two ranks"
assert got == right, f"{what}: {got}, expected {right}."
