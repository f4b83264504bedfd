"""The optimizer, the learning-rate schedule and the global clip."""

from collections.abc import Mapping
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, optimizer
from paddle.distributed import fleet
from paddle.optimizer import lr

from sameloss.common.recipe import Recipe, Schedule


class WholeTensorLamb(optimizer.Lamb):
    """Paddle's LAMB takes its trust ratio from the norms of this rank's shard alone.

    For a tensor-parallel weight, its update is scaled here to the whole tensor's ratio.
    """

    def _append_optimize_op(self, block: Any, param_and_grad: tuple[Tensor, Tensor]) -> None:
        weight = param_and_grad[0]
        if not weight.is_distributed or self._exclude_from_weight_decay_fn(weight):
            super()._append_optimize_op(block, param_and_grad)
            return
        master = self._master_weights.get(weight.name, weight)
        names = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")
        mean, square, *powers = (self._get_accumulator_master(name, weight) for name in names)
        before, corrections = master.detach().clone(), [1 - power.item() for power in powers]
        super()._append_optimize_op(block, param_and_grad)  # for the moments
        change = mean / corrections[0] / ((square / corrections[1]).sqrt() + self._epsilon)
        change += self._lamb_weight_decay * before
        squares = paddle.stack([before.square().sum(), change.square().sum()])
        dist.all_reduce(
            squares, group=fleet.get_hybrid_communicate_group().get_model_parallel_group()
        )
        master.set_value(before - self.get_lr() * (squares[0] / squares[1]).sqrt() * change)
        weight.set_value(master.astype(weight.dtype))


def build_optimizer(parameters: Mapping[str, Tensor], recipe: Recipe, scheduler: Any) -> Any:
    """Decay goes by name and not by parameter groups, since Paddle clips each group by itself."""
    spec = recipe.optimizer
    decayed = {parameter.name for name, parameter in parameters.items() if spec.decay(name)}
    common = {
        "learning_rate": scheduler,
        "parameters": list(parameters.values()),
        "grad_clip": recipe.clip and paddle.nn.ClipGradByGlobalNorm(recipe.clip),
        "multi_precision": recipe.precision != "fp32",
    }
    adam = {"beta1": spec.betas[0], "beta2": spec.betas[1], "epsilon": spec.epsilon, **common}
    if spec.kind == "adamw":
        return optimizer.AdamW(
            weight_decay=float(spec.weight_decay),
            apply_decay_param_fun=lambda name: name.removeprefix("slice@") in decayed,
            **adam,
        )
    if spec.kind == "lamb":
        return WholeTensorLamb(
            lamb_weight_decay=spec.weight_decay,
            exclude_from_weight_decay_fn=lambda parameter: parameter.name not in decayed,
            **adam,
        )
    for parameter in parameters.values():
        if parameter.name in decayed:
            parameter.regularizer = paddle.regularizer.L2Decay(spec.weight_decay)
    foreach = spec.implementation == "foreach"
    if spec.kind == "adam":
        return optimizer.Adam(use_multi_tensor=foreach, **adam)
    if spec.momentum:
        return optimizer.Momentum(momentum=spec.momentum, use_multi_tensor=foreach, **common)
    return optimizer.SGD(**common)


def build_scheduler(spec: Schedule, done: int = 0) -> Any:
    rate = float(spec.rate)
    if spec.kind == "piecewise":
        scheduler = lr.PiecewiseDecay([spec.after], [rate, rate * spec.factor])
    elif spec.kind == "step":
        scheduler = lr.StepDecay(rate, spec.after, spec.factor)
    else:
        decay = lr.CosineAnnealingDecay(rate, spec.total - spec.after)
        scheduler = lr.LinearWarmup(decay, spec.after, rate / (spec.after + 1), rate)
    for _ in range(done):
        scheduler.step()
    return scheduler


def allocate_state(inner: Any, parameters: list[Tensor]) -> None:
    """Paddle makes optimizer state at the first step, but a load needs it to be there."""
    inner._create_accumulators(paddle.base.default_main_program().global_block(), parameters)
