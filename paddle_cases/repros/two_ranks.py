"""Reproductions in fleet and its collectives. A control comes first if it shows the cause."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn, optimizer
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.sharding import group_sharded_parallel

from sameloss.paddle_cases.backend.cpu_bridge import device_stubs
from sameloss.paddle_cases.backend.parallel import degrees
from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect


class Scale(nn.Layer):
    """One weight, which starts at 1."""

    def __init__(self, dtype: str = "float32") -> None:
        super().__init__()
        one = nn.initializer.Constant(1.0)
        self.weight = self.create_parameter([1], dtype=dtype, default_initializer=one)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def start_fleet(context: RankContext, **pipeline: bool) -> None:
    layout, strategy = context.layout, fleet.DistributedStrategy()
    strategy.hybrid_configs = {**degrees(layout), "pp_configs": pipeline}
    strategy.pipeline_configs = {"accumulate_steps": 1, "micro_batch_size": 1}
    if context.device.is_cpu:
        device_stubs.configure(strategy)
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")


def pipeline_of(layers: list[LayerDesc], **options: Any) -> PipelineLayer:
    topology = fleet.get_hybrid_communicate_group().topology()
    return PipelineLayer(layers, topology=topology, loss_fn=lambda y, _: y.sum(), **options)


def train_once(layers: nn.Layer, x: Tensor, clip: Any = None) -> Tensor:
    """One step of SGD at learning rate 1 on the sum of the outputs. Returns the loss."""
    sgd = fleet.distributed_optimizer(optimizer.SGD(1.0, layers.parameters(), grad_clip=clip))
    model = fleet.distributed_model(layers)
    if hasattr(model, "train_batch"):
        return model.train_batch([x, x], sgd)
    loss = model(x).sum()
    loss.backward()
    sgd.step()
    return loss


def distance_moved(layers: nn.Layer) -> float:
    (weight,) = layers.parameters()
    return round(1 - float(weight.item()), 4)


def one_stage_averages_gradients(context: RankContext) -> None:
    start_fleet(context)
    for layers in (Scale(), pipeline_of([LayerDesc(Scale)])):
        train_once(layers, paddle.full([1, 1], 1.0 + 2 * context.rank))
        steps: list[Tensor] = []
        dist.all_gather(steps, paddle.full([1], distance_moved(layers)))
        what = f"Steps of two replicas of a {type(layers).__name__} with gradients 1 and 3"
        expect(what, [step.item() for step in steps], [2, 2])


def fp16_all_reduce(context: RankContext) -> None:
    start_fleet(context)
    for dtype in ("float32", "float16"):
        value = paddle.full([1], 1 + context.rank, dtype)
        dist.all_reduce(value)
        expect(f"Sum of 1 and 2 in {dtype}", value.numpy().item(), 3)


def float64_loss_in_a_pipeline(context: RankContext) -> None:
    start_fleet(context)
    for dtype in ("float32", "float64"):
        layers = pipeline_of([LayerDesc(Scale, dtype), LayerDesc(Scale, dtype)])
        loss = train_once(layers, paddle.full([1, 1], 3, dtype))
        expect(f"The {dtype} loss on stage {context.rank}", loss.numpy().item(), 3)


def clip_counts_tied_weights_once(context: RankContext) -> None:
    start_fleet(context)
    for marked in (True, False):
        layers = pipeline_of([SharedLayerDesc("tied", Scale) for _ in range(2)])
        if marked:
            layers.shared_layers["tied"].weight.is_firstly_shared = context.rank == 0
        train_once(layers, paddle.ones([1, 1]), nn.ClipGradByGlobalNorm(1.0))
        what = "a tied weight that is marked by hand" if marked else "a tied weight"
        expect(f"Length of a step clipped to 1, of {what}", distance_moved(layers), 1)


def lamb_takes_whole_norms(context: RankContext) -> None:
    """The weight is [3, 4] and LAMB's direction [1, 1], so the trust ratio is 5 / sqrt(2)."""

    def step(layer: nn.Layer, start: list[float], wrap: Any) -> list[float]:
        layer.weight.set_value(paddle.to_tensor([start]))
        lamb = wrap(optimizer.Lamb(0.2, 0.0, parameters=layer.parameters(), always_adapt=True))
        layer(paddle.ones([1, 1])).sum().backward()
        lamb.step()
        return [round(a - b, 4) for a, b in zip(start, layer.weight.tolist()[0], strict=True)]

    start_fleet(context)
    whole = step(nn.Linear(1, 2, bias_attr=False), [3.0, 4.0], lambda lamb: lamb)
    expect("LAMB's steps for a whole weight", whole, [0.7071, 0.7071])
    split = meta_parallel.ColumnParallelLinear(1, 2, has_bias=False, gather_output=False)
    steps: list[float] = []
    dist.all_gather_object(steps, *step(split, [3.0 + context.rank], fleet.distributed_optimizer))
    expect("LAMB's steps for a weight that is split over two ranks", steps, whole)


def stage3_restores_a_small_parameter(context: RankContext) -> None:
    """Slices are padded to 256 bytes, so rank 1 holds nothing of a weight of 32 elements."""

    def job(size: int, steps: int) -> tuple[Any, Any]:
        layer = nn.Linear(1, size, bias_attr=False)
        adamw = optimizer.AdamW(parameters=layer.parameters())
        model, adamw, _ = group_sharded_parallel(layer, adamw, "p_g_os", segment_size=0)
        for _ in range(steps):
            model(paddle.ones([1, 1])).sum().backward()
            adamw.step()
            adamw.clear_grad()
        model.init_slice_param()
        return adamw, adamw.sharded_state_dict(layer.sharded_state_dict())

    start_fleet(context)
    moments = {}
    for size in (128, 32):
        folder = str(context.folder / "checkpoints" / str(size))
        dist.save_state_dict(job(size, 2)[1], folder)
        adamw, state = job(size, 1)
        dist.load_state_dict(state, folder)
        (moment,) = (value for key, value in adamw.state_dict().items() if "moment1" in key)
        moments[size] = round(moment[0].item(), 4)
    for size, first in moments.items() if context.rank == 0 else ():
        expect(f"A loaded moment of a weight of {size} elements, with no error", first, 0.19)


def dualpipe_v_saves(context: RankContext) -> None:
    start_fleet(context, use_dualpipev=True)
    saved, loaded = (pipeline_of([LayerDesc(Scale)] * 4, use_dualpipev=True) for _ in range(2))
    values = [2.0 + context.rank, 5.0 - context.rank]
    for weight, value in zip(saved.parameters(), values, strict=True):
        weight.set_value(paddle.full([1], value))
    saved.save_state_dict(str(context.folder / "checkpoints"))
    dist.barrier()
    loaded.set_state_dir(str(context.folder / "checkpoints"))
    expect("Weights after a save and a load", [w.item() for w in loaded.parameters()], values)


def flex_joins_flat_shards(context: RankContext) -> None:
    """A cut at 4 gives rank 0 a row and a bit, and leaves rank 1 the rest of that row."""
    start_fleet(context)
    values, shape = paddle.arange(1, 7, dtype="float32"), (2, 3)
    for cut in (3, 4):
        folder = str(context.folder / "checkpoints" / str(cut))
        own = (slice(0, cut), slice(cut, 6))[context.rank]
        saved = dist.ShardedWeight("w", values[own].clone(), shape, shape, (0, 0), True, own)
        dist.save_state_dict({"w": saved}, folder)
        loaded = paddle.zeros(shape)
        dist.load_state_dict({"w": dist.ShardedWeight("w", loaded, shape, shape, (0, 0))}, folder)
        what = f"A matrix that was saved flat, cut at {cut}, with no error"
        expect(what, loaded.flatten().tolist(), values.tolist())


def stage2_reduces_compiled_gradients(context: RankContext) -> None:
    start_fleet(context)
    for is_compiled in (False, True):
        layers = nn.Sequential(Scale(), Scale())
        if is_compiled:
            paddle.jit.to_static(layers[1], full_graph=True)
        sgd = optimizer.SGD(1.0, layers.parameters())
        model, sgd, _ = group_sharded_parallel(layers, sgd, "os_g")
        for _ in range(2):
            model(paddle.full([1], 1.0 + 2 * context.rank)).sum().backward()
        sgd.step()
        what = f"Steps after two mean gradients of 2, {'compiled' if is_compiled else 'eager'}"
        expect(what, [distance_moved(layer) for layer in layers], [4, 4])
