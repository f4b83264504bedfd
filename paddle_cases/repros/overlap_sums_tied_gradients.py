"""With sharding_comm_overlap, stages sum a tied gradient after each has reduced another slice.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k overlap_sums_tied_gradients
By itself it needs 4 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1,2,3 overlap_sums_tied_gradients.py
"""

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

strategy = fleet.DistributedStrategy()
order = ["dp", "sharding", "pp", "sep", "mp"]
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2, "pp_degree": 2, "order": order}
strategy.hybrid_configs["sharding_configs"].split_param = True
strategy.hybrid_configs["pp_configs"].sharding_comm_overlap = True
fleet.init(is_collective=True, strategy=strategy)

# Only the last of the tied layer's 256 outputs goes on. The stages' buffers differ in length.
one, last = nn.initializer.Constant(1.0), lambda layer, x: layer(x).split(256, 1)[-1]
tied = SharedLayerDesc("tied", nn.Linear, last, "weight", 1, 256, one, False)
own = LayerDesc(nn.Linear, 1, 1, one, False)
for what in ("in a buffer of its own", "beside other weights"):
    layers = PipelineLayer([tied, own, own, tied], 2, None, lambda y, _: y.sum(), [0, 3])
    mixed.MixPrecisionLayer(layers)
    sgd = mixed.MixPrecisionOptimizer(paddle.optimizer.SGD(1.0, layers.parameters()))
    sgd, pipeline = fleet.distributed_optimizer(sgd), fleet.distributed_model(layers)
    if what == "in a buffer of its own":
        pipeline.register_allreduce_overlap_hook(layers, pipeline.sharding_group, 1, False, 1)
    x = paddle.full([1, 1], 1.0 + 2 * pipeline.sharding_group.rank)
    pipeline.train_batch([x, x], sgd)
    got, right = [], [4] * 4
    dist.all_gather_object(got, 1 - layers.shared_layers["tied"].weight.tolist()[0][-1])
    assert got == right, f"Steps of a tied weight {what}: {got}, expected {right}."
