"""Stage 1 raises if a weight is used transposed, since its gradient is then not contiguous.

The router of paddleformers' gpt-oss uses its weight so.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k stage1_reduces_a_transposed_gradient
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 stage1_reduces_a_transposed_gradient.py
"""

import paddle
from paddle.distributed import fleet

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

for transposed in (False, True):
    layer = paddle.nn.Linear(2, 2)
    sgd = fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, layer.parameters()))
    weight = layer.weight.t() if transposed else layer.weight
    paddle.nn.functional.linear(paddle.ones([1, 2]), weight, layer.bias).sum().backward()
    sgd.step()
