"""A pipeline's other stages receive a float64 loss into an fp16 tensor.

gloo aborts on that. NCCL compares no sizes, so there the loss should come out wrong.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k float64_loss_in_a_pipeline
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 float64_loss_in_a_pipeline.py
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer


class Scale(nn.Layer):
    def __init__(self, dtype):
        super().__init__()
        self.weight = self.create_parameter([1], nn.initializer.Constant(1.0), dtype)

    def forward(self, x):
        return x * self.weight


strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

for dtype in ("float32", "float64"):
    layers = PipelineLayer([LayerDesc(Scale, dtype)] * 2, 2, loss_fn=lambda y, _: y.sum())
    sgd = fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, layers.parameters()))
    x = paddle.full([1, 1], 3, dtype)
    got = fleet.distributed_model(layers).train_batch([x, x], sgd).numpy().item()
    assert got == 3, f"The {dtype} loss on stage {fleet.worker_index()}: {got}, expected 3."
