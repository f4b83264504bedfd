"""Under stage 1 V2's comm_overlap, fleet's loss scaler asks for an attribute that only V1 has.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k overlap_takes_a_loss_scaler
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 overlap_takes_a_loss_scaler.py
"""

import traceback

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
options = strategy.hybrid_configs["sharding_configs"]
options.split_param, options.comm_overlap, options.accumulate_steps = True, True, 1
fleet.init(is_collective=True, strategy=strategy)

scaler = fleet.distributed_scaler(paddle.amp.GradScaler())
scaler._enable = True  # Paddle turns a scaler off on a CPU
scaler._scale = paddle.ones([1])
scaler._temp_found_inf_value_false = paddle.zeros([1], "bool")
layer = paddle.nn.Linear(1, 1, bias_attr=False)
mixed.MixPrecisionLayer(layer)
sgd = mixed.MixPrecisionOptimizer(paddle.optimizer.SGD(1.0, layer.parameters()))
sgd = fleet.distributed_optimizer(sgd)
layer(paddle.ones([1, 1])).sum().backward()
try:
    scaler._unscale(sgd)
except AssertionError as error:  # it has no message
    line = traceback.extract_tb(error.__traceback__)[-1].line
    raise AssertionError(f"fleet's scaler stops at: {line}") from error
