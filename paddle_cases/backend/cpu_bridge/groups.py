"""Makes gloo process groups behave as fleet expects NCCL groups to behave."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.base import core

from sameloss.paddle_cases.backend.cpu_bridge import STREAMS, BridgeError, patch
from sameloss.paddle_cases.backend.cpu_bridge.stores import meet
from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker.workarounds import unproven

GLOO = "paddle.base.core:ProcessGroupGloo"
COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce")
FIRST_LINK_ID = 1_000_000  # beyond the ids that fleet gives its own groups


class Task(NamedTuple):
    wait: Callable[[], None]


class Groups:
    def __init__(self, context: RankContext) -> None:
        self._context, gloo = context, core.ProcessGroupGloo
        self._create, self._send, self._receive = gloo.create, gloo.send, gloo.recv
        self._ids: dict[Any, int] = {}
        self._stores: list[object] = []
        self._links: dict[tuple[int, int], tuple[Any, ThreadPoolExecutor]] = {}
        self._batch: list[Callable[[], None]] | None = None

    def create(self, _shared_store: object, rank: int, size: int, group_id: int = 0) -> Any:
        """Groups that share a store collide on its keys, so each gets a store of its own."""
        self._stores.append(meet(self._context, f"group-{group_id}", serves=rank == 0))
        group = self._create(self._stores[-1], rank, size, group_id)
        self._ids[group] = group_id
        return group

    def link_stages(self, pipelines: Sequence[Sequence[int]]) -> None:
        """Give each direction between neighbouring stages its own group and its own thread.

        gloo numbers all of a group's messages with one counter, and its sends block.
        """
        me, pairs = self._context.rank, set()
        for ranks in pipelines:
            for rank, following in zip(ranks, [*ranks[1:], ranks[0]], strict=True):
                pairs |= {(rank, following), (following, rank)} if rank != following else set()
        for suffix in ("", "_on_calc_stream") if pairs else ():
            patch(f"{GLOO}.send{suffix}", _method(self.send))
            patch(f"{GLOO}.recv{suffix}", _method(self.receive))
        for number, pair in enumerate(sorted(pairs), FIRST_LINK_ID):
            if me in pair:
                self._links[pair] = (
                    self.create(None, pair.index(me), 2, number),
                    ThreadPoolExecutor(1),
                )

    def send(self, group: Any, tensor: Any, target: int, sync_op: bool = True) -> Task:
        """Queue a send and return, as a GPU stream does. The caller may then free its tensor.

        A send on the compute stream is ordered before any later write, as the copy here is. Any
        other still reads the tensor until it is waited for, so a write before that is an error.
        """
        unproven(STREAMS)
        link, thread = self._link(group, group.rank(), target)
        copy = tensor.detach().clone()
        queued = thread.submit(lambda: self._send(link, copy, 1, True).wait())
        queued.add_done_callback(Future.result)  # so that a failure is logged
        if sync_op:
            return Task(lambda: None)
        live = tensor.detach()  # the same memory, which outlives the caller's handle on it

        def require_unchanged() -> None:
            if live.numpy().tobytes() != copy.numpy().tobytes():
                raise BridgeError("a tensor was overwritten before its send was waited for")

        if self._batch is not None:
            self._batch.append(require_unchanged)
        return Task(require_unchanged)

    def receive(self, group: Any, tensor: Any, source: int, sync_op: bool = True) -> Task:
        link, thread = self._link(group, source, group.rank())
        queued = thread.submit(lambda: self._receive(link, tensor, 0, True).wait())
        if self._batch is not None:
            self._batch.append(queued.result)
        elif sync_op:
            queued.result()
        return Task(queued.result)

    def start_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> None:
        batch, self._batch = self._batch or [], None
        for wait in batch:
            wait()

    def _link(self, group: Any, source: int, target: int) -> tuple[Any, ThreadPoolExecutor]:
        ranks = dist.get_group(self._ids[group]).ranks
        if (pair := (ranks[source], ranks[target])) not in self._links:
            raise BridgeError(f"the CPU bridge links only neighbouring stages, not ranks {pair}")
        return self._links[pair]


def install(context: RankContext) -> Groups:
    groups = Groups(context)

    def blocking(name: str, group: Any, *arguments: Any) -> Any:
        task = getattr(group, name)(*arguments, True)
        task.wait()
        return task

    patch("paddle.base.core:create_or_get_global_tcp_store", lambda _: lambda: None)
    patch(f"{GLOO}.create", lambda _: staticmethod(groups.create))
    for name in COLLECTIVES if context.layout.world > 1 else ():
        patch(f"{GLOO}.{name}_on_calc_stream", _method(partial(blocking, name)))
    if hasattr(core.ProcessGroupGloo, "_start_coalescing"):
        patch(f"{GLOO}._start_coalescing", _method(lambda *_: groups.start_batch()))
        patch(f"{GLOO}._end_coalescing", _method(lambda *_: groups.end_batch()))
    return groups


def _method(bound: Callable[..., Any]) -> Callable[[object], Any]:
    return lambda _original: lambda *arguments, **options: bound(*arguments, **options)
