"""A global clip counts a weight twice if two stages share it: is_firstly_shared is never set.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k test_clip_counts_tied_weights_once
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 clip_counts_tied_weights_once.py
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

tied = SharedLayerDesc("tied", nn.Linear, None, "weight", 1, 1, nn.initializer.Constant(1.0), False)
for marked, what in ((True, "a tied weight that is marked by hand"), (False, "a tied weight")):
    layers = PipelineLayer([tied, tied], num_stages=2, loss_fn=lambda y, _: y.sum())
    (weight,) = layers.parameters()
    if marked:
        weight.is_firstly_shared = fleet.worker_index() == 0
    sgd = paddle.optimizer.SGD(1.0, [weight], grad_clip=nn.ClipGradByGlobalNorm(1.0))
    sgd, x = fleet.distributed_optimizer(sgd), paddle.ones([1, 1])
    fleet.distributed_model(layers).train_batch([x, x], sgd)
    length = round(1 - weight.item(), 4)
    assert length == 1, f"Length of a step clipped to 1, of {what}: {length}, expected 1."
