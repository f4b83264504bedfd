"""Reproductions that need one rank. A passing control comes first if it shows the cause."""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn, optimizer
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect


def float_of_one_element(_context: RankContext) -> None:
    """NumPy 2.4 refuses what it has warned of since 1.25, so the warning counts as the fault."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Conversion of an array with ndim > 0")
        expect("float() of a tensor of shape [1]", float(paddle.full([1], 2.5)), 2.5)


def optimizer_of_a_rebuilt_model(_context: RankContext) -> None:
    def job(steps: int, saved: dict[str, Any] | None = None) -> Any:
        model = nn.Linear(2, 1, bias_attr=False)
        adam = optimizer.Adam(parameters=model.parameters())
        if saved:
            adam.set_state_dict(saved)
        for _ in range(steps):
            model(paddle.ones([1, 2])).sum().backward()
            adam.step()
            adam.clear_grad()
        return adam.state_dict()

    def moments(state: dict[str, Any]) -> list[list[float]]:
        return [value.tolist() for key, value in state.items() if "moment1" in key]

    numbered_from_zero = paddle.utils.unique_name.guard
    whole = moments(job(3))
    with numbered_from_zero():
        saved = job(2)
    with numbered_from_zero():
        expect("Moments of a model that has its old names", moments(job(1, saved)), whole)
    with numbered_from_zero():
        saved = job(2)
        expect("Moments of a model that is built a second time", moments(job(1, saved)), whole)


def cosine_from_last_epoch(_context: RankContext) -> None:
    stepped = optimizer.lr.CosineAnnealingDecay(0.1, T_max=10)
    built = optimizer.lr.CosineAnnealingDecay(0.1, T_max=10, last_epoch=3)
    while stepped.last_epoch < built.last_epoch:
        stepped.step()
    expect("Rate of a schedule built with last_epoch=3", round(built(), 4), round(stepped(), 4))


def clip_spans_parameter_groups(_context: RankContext) -> None:
    def step_length(grouped: bool) -> float:
        weights = [paddle.create_parameter([1], "float32", is_bias=True) for _ in range(2)]
        parameters = [{"params": [weight]} for weight in weights] if grouped else weights
        sgd = optimizer.SGD(1.0, parameters, grad_clip=nn.ClipGradByGlobalNorm(1.0))
        (3 * weights[0] + 4 * weights[1]).sum().backward()
        sgd.step()
        return round(math.hypot(*(weight.item() for weight in weights)), 4)

    expect("Length of a step clipped to 1, in one group", step_length(False), 1)
    expect("Length of a step clipped to 1, in two groups", step_length(True), 1)


def adam_counts_steps_as_a_power(_context: RankContext) -> None:
    """The power is a product in fp32. Each factor and each product rounds by half an epsilon."""
    beta, steps = 0.999, 100
    weight = paddle.create_parameter([1], "float32")
    adam = optimizer.Adam(beta2=beta, parameters=[weight])
    weight.sum().backward()
    for _ in range(steps):
        adam.step()
    (power,) = (value.item() for key, value in adam.state_dict().items() if "beta2_pow" in key)
    gap, bound = abs(power / beta ** (steps + 1) - 1), (steps + 1) * np.finfo(np.float32).eps
    print(f"After {steps} steps the power of beta2 is off by {gap:.2g}, bound {bound:.2g}")
    expect("Exponent of beta2 after 100 steps", round(math.log(power, beta)), steps + 1)
    expect(f"A relative gap of {gap:.2g} is within {bound:.2g}", gap <= bound, True)


def padding_row_is_zeros(_context: RankContext) -> None:
    table = nn.Embedding(2, 2, padding_idx=0)
    table.set_state_dict({"weight": paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]])})
    expect("The table after loading", table.weight.tolist(), [[1, 2], [3, 4]])
    rows = table(paddle.arange(2))
    expect("Rows of a table whose row 0 is padding", rows.tolist(), [[0, 0], [3, 4]])


def _stepped(kind: Any, steps: int) -> tuple[nn.Layer, Any]:
    with paddle.utils.unique_name.guard():
        layer = nn.Linear(1, 1, bias_attr=False)
        stepper = kind(parameters=layer.parameters())
        for _ in range(steps):
            layer(paddle.ones([1, 1])).sum().backward()
            stepper.step()
            stepper.clear_grad()
    return layer, stepper


def every_optimizer_describes_its_state(_context: RankContext) -> None:
    for kind in (optimizer.AdamW, optimizer.Adam, optimizer.Lamb, optimizer.Momentum):
        layer, stepper = _stepped(kind, 1)
        described = stepper.sharded_state_dict(layer.sharded_state_dict())
        expect(f"Tensors that {kind.__name__} describes", len(described), len(stepper.state_dict()))


def flex_load_fills_a_fresh_optimizer(context: RankContext) -> None:
    def flex_state(layer: nn.Layer, adamw: Any) -> dict[str, Any]:
        return {**(weights := layer.sharded_state_dict()), **adamw.sharded_state_dict(weights)}

    def moments_after_a_load(layer: nn.Layer, adamw: Any) -> list[float]:
        dist.load_state_dict(flex_state(layer, adamw), folder)
        return [round(v.item(), 4) for key, v in adamw.state_dict().items() if "moment1" in key]

    folder = str(context.folder / "checkpoints")
    dist.save_state_dict(flex_state(*_stepped(optimizer.AdamW, 2)), folder)
    stepped = moments_after_a_load(*_stepped(optimizer.AdamW, 1))
    expect("Moments loaded into an optimizer that has stepped", stepped, [0.19])
    try:
        fresh = moments_after_a_load(*_stepped(optimizer.AdamW, 0))
    except Exception:
        return
    expect("Moments loaded into a fresh optimizer, with no error", fresh, [0.19])


def failed_background_save_raises(context: RankContext) -> None:
    from paddle.distributed.flex_checkpoint.dcp.save_state_dict import clear_async_save_task_queue

    def raises(background: bool) -> bool:
        folder = context.folder / "checkpoints" / f"background-{background}"
        (folder / "0_0.distcp").mkdir(parents=True)  # so the shard cannot be written
        try:
            state = {"weight": paddle.ones([1])}
            dist.save_state_dict(state, str(folder), unique_id=0, async_save=background)
            clear_async_save_task_queue()
        except (OSError, RuntimeError, ValueError):
            return True
        return False

    expect("A save that cannot write its shard raises", raises(False), True)
    expect("A background save that cannot write its shard raises", raises(True), True)


def background_save_takes_a_snapshot(context: RankContext) -> None:
    """The writer is a new interpreter, so it reads the tensor long after the step."""
    from paddle.distributed.flex_checkpoint.dcp.save_state_dict import clear_async_save_task_queue

    layer, folder = nn.Linear(1, 1, bias_attr=False), context.folder / "checkpoints"
    adam = optimizer.Adam(beta1=0.5, parameters=layer.parameters())
    layer(paddle.ones([1, 1])).sum().backward()
    adam.step()
    (power,) = (each for name, each in adam.state_dict().items() if "beta1_pow" in name)
    dist.save_state_dict({"power": power}, str(folder), async_save=True)
    adam.step()
    clear_async_save_task_queue()
    saved = paddle.load(str(next(folder.glob("*.distcp"))), return_numpy=True)["power"]
    expect("Adam's power of beta, saved before a step that halves it", saved.item(), 0.25)


def amsgrad_describes_its_state(_context: RankContext) -> None:
    for amsgrad in (False, True):
        layer, adamw = _stepped(partial(optimizer.AdamW, amsgrad=amsgrad), 1)
        described = adamw.sharded_state_dict(layer.sharded_state_dict())
        expect(f"Tensors described with amsgrad={amsgrad}", len(described), len(adamw.state_dict()))


def frozen_norm_passes_its_gradient(_context: RankContext) -> None:
    def gradient(is_frozen: bool) -> float:
        norm = nn.LayerNorm(3, weight_attr=nn.initializer.Constant(2.0))
        norm.weight.trainable = not is_frozen
        x = paddle.to_tensor([[1.0, 2.0, 4.0]], stop_gradient=False)
        (norm(x) * paddle.to_tensor([1.0, 0.0, 0.0])).sum().backward()
        return round(float(x.grad.numpy()[0, 0]), 4)

    expect(
        "Gradient through a LayerNorm whose weight of 2 is frozen", gradient(True), gradient(False)
    )


def compiled_dropout_uses_the_tracker(_context: RankContext) -> None:
    def drop(x: paddle.Tensor) -> paddle.Tensor:
        with get_rng_state_tracker().rng_state("own"):
            return nn.functional.dropout(x, 0.5)

    for name, run in {
        "eager": drop,
        "compiled": paddle.jit.to_static(drop, full_graph=True),
    }.items():
        masks = []
        for global_seed in (1, 2):
            get_rng_state_tracker().reset()
            get_rng_state_tracker().add("own", 3)
            paddle.seed(global_seed)
            masks.append(run(paddle.ones([64])).tolist())
        expect(f"The tracker's seed alone decides the mask, {name}", masks[0] == masks[1], True)


def aoa_copies_to_two_tensors(context: RankContext) -> None:
    """As when a tied token table is loaded into a model whose output layer is its own."""
    folder = str(context.folder / "flex")
    dist.save_state_dict({"table": paddle.ones([1])}, folder)
    state = {name: dist.ShardedWeight(name, paddle.zeros([1]), (1,), (1,), (0,)) for name in "ab"}
    dist.load_state_dict(state, folder, aoa_config={"aoa_statements": ["table -> a", "table -> b"]})
    loaded = [each.local_tensor.item() for each in state.values()]
    expect("Two tensors loaded from one, with no error", loaded, [1.0, 1.0])


def safetensors_load_takes_int64(context: RankContext) -> None:
    for dtype in ("int16", "int64"):
        path = context.folder / dtype / "model.safetensors"
        paddle.save({"ids": paddle.ones([2], dtype)}, str(path), safetensors=True)
        state = {"ids": paddle.zeros([2], dtype)}
        dist.load_state_dict(state, str(path.parent), safetensors=True)
        expect(f"A tensor of {dtype}", state["ids"].tolist(), [1, 1])
