"""Stage 1 V2 does not copy is_firstly_shared to its slices, so a clip counts a tied weight twice.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k v2_clip_counts_tied_weights_once
By itself it needs 4 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1,2,3 v2_clip_counts_tied_weights_once.py
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

strategy = fleet.DistributedStrategy()
order = ["dp", "sharding", "pp", "sep", "mp"]
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2, "pp_degree": 2, "order": order}
strategy.hybrid_configs["sharding_configs"].split_param = True
fleet.init(is_collective=True, strategy=strategy)

tied = SharedLayerDesc("tied", nn.Linear, None, "weight", 1, 1, nn.initializer.Constant(1.0), False)
for marks_slice in (True, False):
    layers = PipelineLayer([tied, tied], num_stages=2, loss_fn=lambda y, _: y.sum())
    (weight,) = layers.parameters()
    # This mark is enough without V2.
    weight.is_firstly_shared = fleet.get_hybrid_communicate_group().get_stage_id() == 0
    mixed.MixPrecisionLayer(layers)
    sgd = paddle.optimizer.SGD(1.0, [weight], grad_clip=nn.ClipGradByGlobalNorm(1.0))
    sgd, x = fleet.distributed_optimizer(mixed.MixPrecisionOptimizer(sgd)), paddle.ones([1, 1])
    if marks_slice:
        sgd._slice_params[weight.name].is_firstly_shared = weight.is_firstly_shared
    fleet.distributed_model(layers).train_batch([x, x], sgd)
    length = round(1 - weight.item(), 4)
    what = "a tied weight whose slice is marked too" if marks_slice else "a marked tied weight"
    assert length == 1, f"Length of a step clipped to 1, of {what}: {length}, expected 1."
