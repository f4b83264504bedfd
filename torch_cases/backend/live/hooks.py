"""Tells `sameloss check` when a Torch trainer runs a model, a backward pass or an update."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

from sameloss.suite.live.patching import Outermost, report_backward, surround, unless_capturing
from sameloss.suite.live.protocol import Listener
from sameloss.torch_cases.backend.live.process import is_capturing

# A compiler that meets a hook runs it as it is.
untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = torch._disable_dynamo


def install(listener: Callable[[], Listener]) -> None:
    listener = unless_capturing(listener, is_capturing)
    report_backward(torch.autograd, listener, _hook_forward(listener), _is_loss)
    torch.autograd.backward = untraced(torch.autograd.backward)
    _hook_updates(listener)
    _hook_loaders(listener)
    surround(optimizers.Optimizer, "__init__", lambda: listener().optimizer_is_built())


def watch(layer: Any, enters: Callable[[Any], None], leaves: Callable[[Any], None]) -> list[Any]:
    def before(_: Any, args: Any, kwargs: Any) -> None:
        if not (torch.compiler.is_compiling() or is_capturing()):
            enters([*args, *kwargs.values()])

    def after(_: Any, __: Any, output: Any) -> None:
        if not (torch.compiler.is_compiling() or is_capturing()):
            leaves(output)

    return [
        layer.register_forward_pre_hook(before, with_kwargs=True),
        layer.register_forward_hook(after),
    ]


def _hook_forward(listener: Callable[[], Listener]) -> Outermost:
    @untraced
    def announce(module: Any, inputs: Any) -> None:
        if (first := next(module.parameters(), None)) is not None:
            listener().forward(module, inputs, torch.is_grad_enabled(), _autocast(first.device))

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return patch.original(module, *args, **kwargs)
        with patch.aside() as is_outermost:
            if is_outermost:
                announce(module, (args, kwargs))
            return patch.original(module, *args, **kwargs)

    patch = Outermost(torch.nn.Module, call)
    return patch


def _hook_updates(listener: Callable[[], Listener]) -> None:
    running: list[Any] = []  # a container's step runs those of its optimizers

    @untraced
    def starts(optimizer: Any, *_: Any) -> None:
        running.append(optimizer)
        if len(running) == 1:
            listener().update_starts(optimizer)

    @untraced
    def ends(*_: Any) -> None:
        running.pop()
        if not running:
            listener().update_ends()

    optimizers.register_optimizer_step_pre_hook(starts)
    optimizers.register_optimizer_step_post_hook(ends)


def _hook_loaders(listener: Callable[[], Listener]) -> None:
    iterator = dataloader._BaseDataLoaderIter
    # A loader with persistent workers makes no new iterator, and torchdata's has its own __iter__.
    surround(dataloader.DataLoader, "__iter__", lambda: listener().loader_starts())
    surround(iterator, "__init__", lambda: listener().loader_starts())
    # A sampler shuffles later, when its first batch is asked for.
    seed = (lambda: listener().loader_seed_starts(), lambda: listener().loader_seed_ends())
    surround(iterator, "__init__", *seed)


def _is_loss(tensor: Any, gradient: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and (gradient is None or tensor.numel() == 1)


def _autocast(device: torch.device) -> str | None:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    return None
