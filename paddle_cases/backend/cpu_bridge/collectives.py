"""Builds the collectives that gloo lacks in Paddle from the two that it has."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from sameloss.paddle_cases.backend.cpu_bridge import COLLECTIVES, CONCAT, BridgeError, patch
from sameloss.paddle_cases.backend.cpu_bridge.groups import GLOO, Task
from sameloss.suite.worker.workarounds import unproven


def install() -> None:
    for suffix in ("", "_on_calc_stream"):
        patch(f"{GLOO}.reduce_scatter_tensor{suffix}", lambda _: reduce_scatter)
        patch(f"{GLOO}.all_to_all_single{suffix}", lambda _: all_to_all)
    patch("paddle._C_ops:c_concat", lambda _: _concat)


def _concat(part: Tensor, _rank: int, _ranks: int, group: int, *_: Any) -> Any:
    unproven(CONCAT)
    return Concat.apply(part, dist.get_group(group))


class Concat(paddle.autograd.PyLayer):
    """Joins the TP ranks' parts along the last axis, as `c_concat` does on a GPU."""

    @staticmethod
    def forward(saved: Any, part: Tensor, group: Any) -> Tensor:
        saved.group = group
        parts = _gather(saved.group.process_group, part.numpy())
        return paddle.to_tensor(np.concatenate(parts, -1))

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Tensor:
        return gradient.chunk(saved.group.nranks, -1)[saved.group.rank].contiguous()


def reduce_scatter(group: Any, output: Tensor, own: Tensor, op: Any, sync_op: bool = True) -> Task:
    total = own.detach().clone()
    group.all_reduce(total, op, True).wait()
    return _deliver(np.split(total.numpy(), group.size())[group.rank()], output, own, sync_op)


def all_to_all(
    group: Any,
    output: Tensor,
    own: Tensor,
    expected: list[int],
    sent: list[int],
    sync_op: bool = True,
) -> Task:
    ranks, me = group.size(), group.rank()
    sizes = _gather(group, np.array(sent or [own.shape[0] // ranks] * ranks))
    if sizes[:, me].tolist() != (expected or [output.shape[0] // ranks] * ranks):
        raise BridgeError(f"an all-to-all expects {expected} rows, and gets {sizes[:, me]}")
    rows = own.numpy()
    padded = np.zeros((sizes.sum(1).max(), *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    senders = zip(_gather(group, padded), sizes.cumsum(1), strict=True)
    received = np.concatenate([np.split(block, ends)[me] for block, ends in senders])
    return _deliver(received, output, own, sync_op)


def _gather(group: Any, values: Any) -> Any:
    own = paddle.to_tensor(values)
    everyones = paddle.empty([group.size() * own.shape[0], *own.shape[1:]], own.dtype)
    group.all_gather_into_tensor(everyones, own, True).wait()
    return everyones.numpy().reshape(group.size(), *values.shape)


def _deliver(result: Any, output: Tensor, own: Tensor, sync_op: bool) -> Task:
    """Give an asynchronous call its result only at the wait, the latest that a device may.

    So a read before the wait finds the old values, and a write before it is an error.
    """
    unproven(COLLECTIVES)
    sent, is_due = own.numpy().tobytes(), True

    def wait() -> None:
        nonlocal is_due
        if is_due:
            is_due = False
            if own.numpy().tobytes() != sent:
                raise BridgeError("a tensor was overwritten before its collective was waited for")
            with paddle.no_grad():
                paddle.assign(paddle.to_tensor(result.reshape(output.shape)), output.detach())

    if sync_op:
        wait()
    return Task(wait)
