"""fleet never averages the gradients of a PipelineLayer of one stage over its replicas.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k one_stage_averages_gradients
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 one_stage_averages_gradients.py
"""

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

linear = LayerDesc(nn.Linear, 1, 1, nn.initializer.Constant(1.0), bias_attr=False)
for what, layers in (
    ("Scale", linear.build_layer()),  # a plain layer, which scales by its one weight
    ("PipelineLayer", PipelineLayer([linear], num_stages=1, loss_fn=lambda y, _: y.sum())),
):
    sgd = fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, layers.parameters()))
    model, x = fleet.distributed_model(layers), paddle.full([1, 1], 1.0 + 2 * dist.get_rank())
    if hasattr(model, "train_batch"):
        model.train_batch([x, x], sgd)
    else:
        model(x).sum().backward()
        sgd.step()
    got = []
    dist.all_gather_object(got, 1 - layers.parameters()[0].item())
    what = f"Steps of two replicas of a {what} with gradients 1 and 3"
    assert got == [2, 2], f"{what}: {got}, expected [2, 2]."
