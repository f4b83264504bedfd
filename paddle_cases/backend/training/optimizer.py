"""Builds the optimizer and the learning-rate scheduler, and handles gradient clipping."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor, optimizer
from paddle.optimizer import lr

from sameloss.common.spec.recipe import Recipe, Schedule
from sameloss.paddle_cases.backend.training import workarounds


def build_optimizer(
    parameters: Mapping[str, Tensor], recipe: Recipe, scheduler: Any, sharded: bool = False
) -> Any:
    parameters = {name: p for name, p in parameters.items() if recipe.parameters[name].trains}
    spec, listed = recipe.optimizer, list(parameters.values())
    decayed = {
        parameter.name
        for name, parameter in parameters.items()
        if spec.decay(recipe.parameters[name])
    }
    # Paddle's sharding takes no parameter groups, so there a user has no such choice.
    could_group = 0 < len(decayed) < len(listed) and not sharded
    if recipe.clip and could_group and not workarounds.avoids_parameter_groups():
        listed = [
            {"params": [p for p in listed if (p.name in decayed) == d]} for d in (True, False)
        ]
    common = {
        "learning_rate": scheduler,
        "parameters": listed,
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
        return workarounds.lamb_for(parameters.values())(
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


def seek(scheduler: Any, spec: Schedule, done: int) -> None:
    scheduler.set_state_dict(build_scheduler(spec, done).state_dict())


def allocate_state(inner: Any, parameters: list[Tensor]) -> None:
    """Create the state as the first step would. This picks up what `set_state_dict` loaded."""
    inner._create_accumulators(paddle.base.default_main_program().global_block(), parameters)


def allocate_masters(inner: Any, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if parameter.dtype != paddle.float32:
            inner._create_master_weight(parameter)
