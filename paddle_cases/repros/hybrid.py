"""Reproductions in stage 1 V2, and where parallel axes meet. A control comes first, if any."""

import math
import traceback
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn, optimizer
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, LayerDesc, SharedLayerDesc
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)
from paddle.distributed.sharding import group_sharded_parallel

from sameloss.paddle_cases.backend import stage1_v2
from sameloss.paddle_cases.backend.cpu_bridge import device_stubs
from sameloss.paddle_cases.backend.parallel import grid
from sameloss.paddle_cases.repros.two_ranks import Scale, distance_moved, pipeline_of
from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect


class Wide(nn.Layer):
    """Like `Scale`, by the last of 256 weights."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = self.create_parameter([256], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.split(256)[-1]


def start_fleet(context: RankContext) -> None:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = grid(context.layout)
    strategy.pipeline_configs = {"accumulate_steps": 1, "micro_batch_size": 1}
    if stage1_v2.is_used(context.layout):
        stage1_v2.configure(strategy, context.layout, 1)
    if context.device.is_cpu:
        device_stubs.configure(strategy)
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")


def sgd_with_main_grad(layers: nn.Layer, clip: Any = None) -> Any:
    MixPrecisionLayer(layers)
    sgd = optimizer.SGD(1.0, layers.parameters(), grad_clip=clip)
    return fleet.distributed_optimizer(MixPrecisionOptimizer(sgd))


def of_all_ranks(value: float) -> list[float]:
    values: list[float] = []
    dist.all_gather_object(values, value)
    return values


def v2_trains_without_main_grad(context: RankContext) -> None:
    start_fleet(context)
    for has_main_grad in (True, False):
        layer, distances = Scale(), []
        if has_main_grad:
            sgd = sgd_with_main_grad(layer)
        else:
            sgd = fleet.distributed_optimizer(optimizer.SGD(1.0, layer.parameters()))
        for _ in range(3):
            layer(paddle.ones([1])).sum().backward()
            sgd.step()
            sgd.clear_grad()
            distances.append(distance_moved(layer))
        what = f"Distances after steps of 1, with{'' if has_main_grad else 'out'} main_grad"
        expect(what, distances, [1, 2, 3])


def v2_clip_counts_tied_weights_once(context: RankContext) -> None:
    """The weight is marked by hand, which is enough without V2."""
    start_fleet(context)
    for marks_slice in (True, False):
        layers, x = pipeline_of([SharedLayerDesc("tied", Scale)] * 2), paddle.ones([1, 1])
        (weight,) = layers.parameters()
        weight.is_firstly_shared = context.pp_rank == 0
        sgd = sgd_with_main_grad(layers, nn.ClipGradByGlobalNorm(1.0))
        if marks_slice:
            sgd._slice_params[weight.name].is_firstly_shared = weight.is_firstly_shared
        fleet.distributed_model(layers).train_batch([x, x], sgd)
        what = "a tied weight whose slice is marked too" if marks_slice else "a marked tied weight"
        expect(f"Length of a step clipped to 1, of {what}", distance_moved(layers), 1)


def v2_sums_the_first_step_over_sep(context: RankContext) -> None:
    start_fleet(context)
    layer, steps = Scale(), []
    sgd = sgd_with_main_grad(layer)
    for _ in range(2):
        before = distance_moved(layer)
        layer(paddle.full([1], 1.0 + context.cp_rank)).sum().backward()
        sgd.step()
        sgd.clear_grad()
        steps.append(of_all_ranks(distance_moved(layer) - before))
    expect("Second steps of sep ranks with gradients 1 and 2", steps[1], [3] * 4)
    expect("First steps of sep ranks with gradients 1 and 2", steps[0], [3] * 4)


def overlap_sums_tied_gradients(context: RankContext) -> None:
    """The stages' buffers differ in length, so other ranks get the reduced tied gradient."""
    start_fleet(context)
    tied, own = SharedLayerDesc("tied", Wide), LayerDesc(Scale)
    for has_own_buffer in (True, False):
        layers = pipeline_of([tied, own, own, tied], seg_method=[0, 3])
        weight = layers.shared_layers["tied"].weight
        sgd, pipeline = sgd_with_main_grad(layers), fleet.distributed_model(layers)
        if has_own_buffer:
            pipeline.register_allreduce_overlap_hook(layers, pipeline.sharding_group, 1, False, 1)
        x = paddle.full([1, 1], 1.0 + 2 * context.dp_rank)
        pipeline.train_batch([x, x], sgd)
        what = "in a buffer of its own" if has_own_buffer else "beside other weights"
        expect(
            f"Steps of a tied weight {what}", of_all_ranks(1 - weight.numpy()[-1].item()), [4] * 4
        )


def overlap_takes_a_loss_scaler(context: RankContext) -> None:
    start_fleet(context)
    layer, scaler = Scale(), fleet.distributed_scaler(paddle.amp.GradScaler())
    scaler._enable = True  # Paddle turns a scaler off on a CPU
    scaler._scale = paddle.ones([1])
    scaler._temp_found_inf_value_false = paddle.zeros([1], "bool")
    sgd = sgd_with_main_grad(layer)
    layer(paddle.ones([1])).sum().backward()
    try:
        scaler._unscale(sgd)
    except AssertionError as error:  # it has no message
        line = traceback.extract_tb(error.__traceback__)[-1].line
        raise AssertionError(f"fleet's scaler stops at: {line}") from None


def pipeline_overlap_keeps_experts_apart(context: RankContext) -> None:
    start_fleet(context)
    layers = pipeline_of([LayerDesc(Scale)] * 2)
    (expert,) = layers.parameters()
    copies = fleet.get_hybrid_communicate_group().get_moe_sharding_parallel_group()
    expert.color, expert.no_sync = {"color": "moe_expert", "group": copies}, True
    x = paddle.full([1, 1], 1.0 + 2 * context.ep_rank)
    sgd = sgd_with_main_grad(layers)
    fleet.distributed_model(layers).train_batch([x, x], sgd)
    steps = of_all_ranks(distance_moved(layers))[:2]
    expect("Steps of two experts with gradients 1 and 3", steps, [1, 3])


def _clipped_steps_of_a_split_weight(context: RankContext) -> None:
    """Each of the weight's two elements has the same gradient."""
    start_fleet(context)
    for by_axis in (True, False):
        layer = ColumnParallelLinear(1, 2, has_bias=False, gather_output=False)
        layer.weight.set_value(paddle.ones([1, 1]))
        sgd = sgd_with_main_grad(layer, nn.ClipGradByGlobalNorm(1.0))
        sgd._grad_clip.split_norm_comm = by_axis
        layer(paddle.ones([1, 1])).sum().backward()
        sgd.step()
        length = round(2**0.5 * (1 - layer.weight.item()), 4)
        expect(f"Length of a step clipped to 1, with split_norm_comm={by_axis}", length, 1)


def clip_counts_split_weights_once_under_sep(context: RankContext) -> None:
    _clipped_steps_of_a_split_weight(context)


def clip_counts_split_weights_once_beside_experts(context: RankContext) -> None:
    _clipped_steps_of_a_split_weight(context)


def fused_sequence_parallel_hooks(context: RankContext) -> None:
    start_fleet(context)
    for fused in (False, True):
        layer = Scale()
        sequence_parallel_utils.mark_as_sequence_parallel_parameter(layer.weight)
        sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(layer, 1, fused)
        try:
            layer(paddle.full([1], 1.0 + context.rank)).sum().backward()
        except SystemError as error:  # which is how Paddle passes on what a hook raises
            raise error.__cause__ or error from None
        expect(f"Sum of gradients 1 and 2, with fusion {fused}", layer.weight.grad.item(), 3)


def stage3_releases_frozen_weights(context: RankContext) -> None:
    start_fleet(context)
    trained, frozen = Scale(), Scale()
    frozen.weight.trainable = False
    sgd = optimizer.SGD(1.0, trained.parameters())
    layers = nn.Sequential(trained, frozen)
    model, sgd, _ = group_sharded_parallel(layers, sgd, "p_g_os", segment_size=0)
    model(paddle.ones([1])).sum().backward()
    sgd.step()
    for name, layer in (("trained", trained), ("frozen", frozen)):
        is_whole = layer.weight._is_initialized()
        expect(f"Every rank has all of a {name} weight after a step", is_whole, False)


def v2_recovers_from_an_overflow(context: RankContext) -> None:
    """A loss scaler tells the optimizer to skip a step in just this way."""
    start_fleet(context)
    for clip in (None, nn.ClipGradByGlobalNorm(2.0)):
        layer = Scale()
        MixPrecisionLayer(layer)
        adam = optimizer.Adam(1.0, parameters=layer.parameters(), grad_clip=clip)
        stepper = fleet.distributed_optimizer(MixPrecisionOptimizer(adam))
        for gradient in (math.nan, 1.0):
            layer(paddle.full([1], gradient)).sum().backward()
            adam._set_auxiliary_var("found_inf", paddle.to_tensor([math.isnan(gradient)]))
            stepper.step()
            stepper.clear_grad()
        what = f"A step of 1 after a skipped one, with{'' if clip else 'out'} a clip"
        expect(what, distance_moved(layer), 1)
