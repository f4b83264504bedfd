"""Tells `sameloss check` when a Paddle trainer runs a model, a backward pass or an update."""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.amp.auto_cast import _in_amp_guard, _in_pure_fp16_guard
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer
from paddle.io.dataloader.dataloader_iter import _DataLoaderIterMultiProcess as WorkersIterator
from paddle.optimizer import Optimizer

from sameloss.paddle_cases.backend.live import models
from sameloss.paddle_cases.backend.live.process import is_capturing
from sameloss.suite.live.patching import Outermost, report_backward, surround, unless_capturing
from sameloss.suite.live.protocol import Listener

# Fleet's sharding calls the last one directly.
UPDATES = ("step", "minimize", "_apply_optimize")
# Their step reduces the gradients, runs an optimizer's updates, and then passes the weights round.
WRAPPERS = (HybridParallelOptimizer, MixPrecisionOptimizer, models.STAGE1, models.STAGE1_V2)


def install(listener: Callable[[], Listener]) -> None:
    listener = unless_capturing(listener, is_capturing)
    patch = _hook_forward(listener)
    for owner in (paddle.Tensor, paddle.autograd):
        report_backward(owner, listener, patch, _is_loss)
    _hook_stages(listener, patch)
    _hook_updates(listener)
    surround(Optimizer, "__init__", lambda: listener().optimizer_is_built())
    surround(paddle.io.DataLoader, "__iter__", lambda: listener().loader_starts())
    # Only a loader with workers draws a seed, and it starts them before its sampler shuffles.
    surround(WorkersIterator, "__init__", lambda: listener().loader_seed_starts())
    surround(WorkersIterator, "_init_workers", lambda: listener().loader_seed_ends())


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


def _hook_forward(listener: Callable[[], Listener]) -> Outermost:
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode() or paddle.base.dygraph.base.in_sot_simulation_mode():
            return patch.original(layer, *args, **kwargs)
        with patch.aside() as is_outermost:
            if is_outermost and next(layer.named_parameters(), None) is not None:
                listener().forward(layer, (args, kwargs), paddle.is_grad_enabled(), _autocast())
            return patch.original(layer, *args, **kwargs)

    patch = Outermost(paddle.nn.Layer, call)
    return patch


def _hook_stages(listener: Callable[[], Listener], patch: Outermost) -> None:
    """Fleet's schedules call a stage's `forward` itself, once for each of the stage's chunks."""
    original = PipelineLayer.forward

    @functools.wraps(original)
    def forward(stage: Any, input: Any, chunk_id: int | None = None, **options: Any) -> Any:
        with patch.aside() as is_outermost:
            if is_outermost and paddle.in_dynamic_mode():
                batch = input if stage._stage_id == 0 and not chunk_id else ()
                listener().forward(stage, ((batch,), {}), paddle.is_grad_enabled(), _autocast())
            return original(stage, input, chunk_id, **options)

    PipelineLayer.forward = forward


def _hook_updates(listener: Callable[[], Listener]) -> None:
    """Paddle has no hooks for all optimizers, so the methods of each class are wrapped.

    An update starts in the first optimizer, and ends with the outermost wrapper's step."""
    depth, has_started = 0, False

    def watched(original: Any) -> Any:
        @functools.wraps(original)
        def update(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth, has_started
            if not paddle.in_dynamic_mode():
                return original(optimizer, *args, **kwargs)
            has_started &= depth > 0
            if not has_started and isinstance(optimizer, Optimizer):
                has_started = True
                listener().update_starts(optimizer)
            depth += 1
            try:
                result = original(optimizer, *args, **kwargs)
            finally:
                depth -= 1
            if has_started and not depth:
                listener().update_ends()
            return result

        return update

    def wrap(kind: Any, /, **_: Any) -> None:
        for name in filter(vars(kind).get, UPDATES):
            setattr(kind, name, watched(vars(kind)[name]))
        for subclass in kind.__subclasses__():
            wrap(subclass)

    for kind in (Optimizer, *WRAPPERS):
        wrap(kind)
    Optimizer.__init_subclass__ = classmethod(wrap)


def _is_loss(tensor: Any, gradient: Any) -> bool:
    return isinstance(tensor, paddle.Tensor) and gradient is None


def _autocast() -> str | None:
    if _in_amp_guard() or _in_pure_fp16_guard():
        return str(paddle.base.framework._dygraph_tracer()._amp_dtype)
    return None
