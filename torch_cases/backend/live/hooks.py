"""Tells `sameloss check` when a Torch trainer runs a model, a backward pass or an update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

from sameloss.suite.live.patching import Outermost, report_backward, surround, unless_capturing
from sameloss.suite.live.protocol import Listener
from sameloss.torch_cases.backend.live.library_hooks import Libraries
from sameloss.torch_cases.backend.live.process import is_capturing

# A compiler that meets a hook runs it as it is.
untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = torch._disable_dynamo


def install(listener: Callable[[], Listener]) -> None:
    listener = unless_capturing(listener, is_capturing)
    updates = _Updates(listener)
    report_backward(torch.autograd, listener, patch := _hook_forward(listener, updates), _is_loss)
    _hook_replays(listener, patch)
    torch.autograd.backward = untraced(torch.autograd.backward)
    optimizers.register_optimizer_step_pre_hook(updates.starts)
    optimizers.register_optimizer_step_post_hook(updates.ends)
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


def _hook_forward(listener: Callable[[], Listener], updates: "_Updates") -> Outermost:
    @untraced
    def announce(module: Any, inputs: Any) -> None:
        libraries.hook_imported()
        first = next(module.parameters(), None)
        if first is not None and not libraries.is_inferring_shapes():
            listener().forward(module, inputs, torch.is_grad_enabled(), _autocast(first.device))

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return patch.original(module, *args, **kwargs)
        with patch.aside() as is_outermost:
            if is_outermost:
                announce(module, (args, kwargs))
            return patch.original(module, *args, **kwargs)

    patch = Outermost(torch.nn.Module, call)
    libraries = Libraries(listener, patch, updates.as_one)
    return patch


def _hook_replays(listener: Callable[[], Listener], patch: Outermost) -> None:
    def announce() -> None:
        with patch.aside() as is_outermost:
            if is_outermost:
                listener().replay_starts()

    surround(torch.cuda.CUDAGraph, "replay", announce)


class _Updates:
    """Reports one update, however many optimizers step inside a container or a library's step."""

    def __init__(self, listener: Callable[[], Listener]) -> None:
        self._listener = listener
        self._depth = 0
        self._first: Any = None  # the optimizer that started the update
        self._groups: dict[int, Any] = {}  # of an optimizer, as the library's step found them

    @untraced
    def starts(self, optimizer: Any, *_: Any) -> None:
        self._depth += 1
        groups = self._groups.get(id(optimizer))
        if self._first is None:
            self._first = optimizer
            # ZeRO hides all groups but one while it steps, and with them their rates and settings.
            with _showing(optimizer, groups):
                self._listener().update_starts(optimizer)
        elif optimizer is self._first and groups:
            self._listener().update_continues()

    @untraced
    def ends(self, *_: Any) -> None:
        self._depth -= 1
        if self._first is not None and not self._depth:
            self._first = None
            self._listener().update_ends()

    @contextmanager
    def as_one(self, wrapper: Any) -> Iterator[None]:
        if (inner := vars(wrapper).get("optimizer")) is not None:
            self._groups[id(inner)] = inner.param_groups
        self._depth += 1
        try:
            yield
        finally:
            self._groups = {}
        self.ends()


@contextmanager
def _showing(optimizer: Any, groups: Any) -> Iterator[None]:
    if groups is None:
        yield
        return
    shown, optimizer.param_groups = optimizer.param_groups, groups
    try:
        yield
    finally:
        optimizer.param_groups = shown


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
