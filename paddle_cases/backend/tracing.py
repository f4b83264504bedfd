"""Shows `check --against` the calls and the settings of a user's Paddle layers."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn
from paddle.jit.dy2static.program_translator import StaticFunction

from sameloss.paddle_cases.backend.porting import BATCH_NORM
from sameloss.paddle_cases.backend.probe import is_capturing
from sameloss.suite.backend.porting import ModelTensor
from sameloss.suite.backend.tracing import Settings

NEUTRAL = {
    "eps": "epsilon",
    "variance_epsilon": "epsilon",
    "dim": "axis",
    "ksize": "kernel_size",
    "normalize_before": "norm_first",
    "use_nesterov": "nesterov",
}
RULES = ("epsilon", "momentum", "use_nesterov", "amsgrad", "beta1", "beta2")


def base_class() -> type:
    return nn.Layer  # type: ignore[no-any-return]


def is_compiled(model: Any) -> bool:
    layers = model.sublayers(include_self=True)
    return any(isinstance(each.forward, StaticFunction) for each in layers)


def watch(layer: Any, enters: Callable[[Any], None], leaves: Callable[[Any], None]) -> list[Any]:
    def before(_: Any, args: Any, kwargs: Any) -> None:
        if paddle.in_dynamic_mode() and not is_capturing():
            enters([*args, *kwargs.values()])

    def after(_: Any, __: Any, output: Any) -> None:
        if paddle.in_dynamic_mode() and not is_capturing():
            leaves(output)

    return [
        layer.register_forward_pre_hook(before, with_kwargs=True),
        layer.register_forward_post_hook(after),
    ]


def parts(entry: ModelTensor) -> list[str]:
    return [entry.name]


def is_dense(tensor: Any) -> bool:
    return bool(tensor.is_dense() and tensor._is_initialized())


def settings(layer: Any) -> Settings:
    found = {NEUTRAL.get(k.lstrip("_"), k.lstrip("_")): v for k, v in vars(layer).items()}
    if isinstance(layer, BATCH_NORM):  # Paddle's is the share of the old value
        found["momentum"] = 1 - layer._momentum
    if isinstance(layer, nn.AvgPool1D | nn.AvgPool2D | nn.AvgPool3D):
        found["count_include_pad"] = not layer.exclusive
    return found


def rules(optimizer: Any) -> dict[int, Settings]:
    groups = optimizer._param_groups
    groups = groups if groups and isinstance(groups[0], dict) else [{"params": groups}]
    # Stepping a group overwrites the attributes with its own settings.
    defaults = {
        name: vars(optimizer)[f"_{name}"] for name in RULES if f"_{name}" in vars(optimizer)
    }
    defaults |= getattr(optimizer, "_default_dict", {})
    found = {}
    for group in groups:
        given = defaults | group
        shared = {NEUTRAL.get(name, name): given[name] for name in RULES if name in given}
        for parameter in group["params"]:
            rate = {"learning rate": _rate(optimizer, parameter)}
            found[id(parameter)] = shared | rate | _decay(optimizer, given, parameter)
    return found


def _rate(optimizer: Any, parameter: Any) -> float:
    """A group's `learning_rate` is a factor, which Paddle stores in its parameters."""
    factor = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)
    ratio = getattr(optimizer, "_lr_ratio", None)
    return float(optimizer.get_lr() * factor * (ratio(parameter) if ratio else 1.0))


def _decay(optimizer: Any, group: Settings, parameter: Any) -> Settings:
    if isinstance(optimizer, paddle.optimizer.AdamW):
        applies = optimizer._apply_decay_param_fun
        decay = group["weight_decay"] if applies is None or applies(parameter.name) else 0.0
        return {"weight decay": decay, "L2 penalty": 0.0}
    regularizer = getattr(parameter, "regularizer", None) or optimizer.regularization
    penalty = getattr(regularizer, "_coeff", group.get("regularization_coeff", 0.0))
    return {"weight decay": 0.0, "L2 penalty": penalty}
