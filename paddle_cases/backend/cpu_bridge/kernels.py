"""Paddle's plain operations, for three kernels that users' trainers call and only a GPU has.

The suite's own trainers avoid them.
"""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from sameloss.paddle_cases.backend.cpu_bridge import patch
from sameloss.paddle_cases.backend.cpu_bridge.collectives import Concat
from sameloss.suite.worker.workarounds import unproven

STANDS_IN = "the kernel {}, which the CPU bridge stands in for"


def install() -> None:
    patch("paddle._C_ops:c_split", lambda _: _split)
    patch("paddle._C_ops:c_softmax_with_cross_entropy", lambda _: _cross_entropy)
    patch("paddle.incubate.nn.functional:fused_rms_norm_ext", lambda _: _rms_norm)


def _split(tensor: Tensor, rank: int, ranks: int, *_: Any) -> Tensor:
    unproven(STANDS_IN.format("c_split"))
    return tensor.chunk(ranks, -1)[rank].clone()


def _cross_entropy(
    part: Tensor, labels: Tensor, ignored: int, group: int, rank: int, ranks: int
) -> tuple[Tensor, Tensor]:
    unproven(STANDS_IN.format("c_softmax_with_cross_entropy"))
    logits = Concat.apply(part, dist.get_group(group)) if ranks > 1 else part
    loss, softmax = paddle.nn.functional.softmax_with_cross_entropy(
        logits, labels, ignore_index=ignored, return_softmax=True
    )
    return softmax.chunk(ranks, -1)[max(rank, 0)], loss


def _rms_norm(
    x: Tensor, scale: Tensor, epsilon: float = 1e-5, name: str | None = None
) -> tuple[Tensor, Tensor]:
    unproven(STANDS_IN.format("fused_rms_norm_ext"))
    factor = paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)
    return x * factor * scale, factor.squeeze(-1)
