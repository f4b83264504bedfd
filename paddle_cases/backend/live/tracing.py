"""Shows a traced trainer's gradients to `sameloss check`: before a clip, and before an update."""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import hybrid_parallel_optimizer
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_utils
from paddle.nn.clip import ClipGradBase
from paddle.optimizer import Optimizer

from sameloss.paddle_cases.backend.live.process import is_capturing
from sameloss.suite.live.protocol import GradientListener

CLIPS = (
    ClipGradBase,
    hybrid_parallel_optimizer.HybridParallelClipGrad,
    group_sharded_utils.GroupShardedClipGrad,
)


def install(listener: Callable[[], GradientListener]) -> None:
    for kind in CLIPS:
        _report(kind, "__call__", lambda _, gradients: listener().clips(gradients))
    # Each optimizer calls this between its clip, which may make new tensors, and its rule.
    _report(Optimizer, "append_regularization_ops", lambda a, b: listener().applies(a, b, 1.0))
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        setattr(paddle.nn.utils, name, _reporting(getattr(paddle.nn.utils, name), listener))


def local(tensor: Any) -> Any:
    return tensor._local_value() if tensor.is_dist() else tensor


def _report(owner: type, name: str, report: Callable[[Any, Any], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(instance: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode() and not is_capturing():
            report(instance, gradients)
        return original(instance, gradients, *args, **kwargs)

    setattr(owner, name, method)


def _reporting(original: Any, listener: Callable[[], GradientListener]) -> Any:
    @functools.wraps(original)
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, paddle.Tensor) else list(parameters)
        if not is_capturing():
            listener().clips([(each, each.grad) for each in listed])
        return original(listed, *args, **kwargs)

    return clip
