"""Shows a traced trainer's gradients to `sameloss check`: before a clip, and before an update."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sameloss.suite.live.protocol import GradientListener
from sameloss.torch_cases.backend.live import optimizers
from sameloss.torch_cases.backend.live.hooks import untraced
from sameloss.torch_cases.backend.live.process import is_capturing

CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


def install(listener: Callable[[], GradientListener]) -> None:
    @untraced
    def clips(parameters: list[Any]) -> None:
        if not is_capturing():
            listener().clips([(each, each.grad) for each in parameters])

    def applies(optimizer: Any) -> None:
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales them itself
        gradients = [(each, each.grad) for each in optimizers.parameters(optimizer)]
        listener().applies(optimizer, gradients, 1.0 if scale is None else float(scale))

    @untraced
    def steps(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if is_capturing() or optimizers.inside(optimizer) != [optimizer]:
            return None
        if not callable(closure := args[1] if args[1:] else kwargs.get("closure")):
            applies(optimizer)
            return None

        def then_applies() -> Any:
            loss = closure()
            applies(optimizer)
            return loss

        if args[1:]:
            return (args[0], then_applies, *args[2:]), kwargs
        return args, kwargs | {"closure": then_applies}

    register_optimizer_step_pre_hook(steps)
    for module in (torch.nn.utils, torch.nn.utils.clip_grad):
        for name in filter(vars(module).get, CLIPS):
            setattr(module, name, _reporting(getattr(module, name), clips))


def local(tensor: Any) -> Any:
    """A collective that the trainer has started may not have filled the tensor yet."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def _reporting(original: Any, report: Callable[[list[Any]], None]) -> Any:
    @functools.wraps(original)
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        report(listed)
        return original(listed, *args, **kwargs)

    return clip
