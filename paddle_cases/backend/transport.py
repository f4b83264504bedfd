"""Preparing fleet's process groups: a device's own collectives, or gloo through the CPU bridge."""

import os
import socket

from paddle.base import core

from sameloss.common.spec.layout import Layout
from sameloss.paddle_cases.backend import device
from sameloss.paddle_cases.backend.cpu_bridge import auto_parallel, device_stubs, groups
from sameloss.suite.backend.context import RankContext, reserve_port
from sameloss.suite.worker.sockets import tuning_new_sockets

ON_CPU = "gloo with the CPU bridge"

_reserved: list[socket.socket] = []


def join(context: RankContext) -> str:
    """Set what `fleet.init` reads. The caller chooses the strategy, and so calls that itself."""
    master = choose_master(context)
    # Only the master's port is used. The other endpoints serve to count the ranks.
    endpoints = [
        master,
        *(f"{master.partition(':')[0]}:{n}" for n in range(1, context.layout.world)),
    ]
    os.environ.update(
        PADDLE_TRAINER_ID=str(context.rank),
        PADDLE_TRAINERS_NUM=str(context.layout.world),
        PADDLE_CURRENT_ENDPOINT=endpoints[context.rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_DISTRI_BACKEND=context.device.collectives,
    )
    os.environ[f"FLAGS_selected_{context.device.type}s"] = str(context.device.index)
    device.prepare(context)
    # On a CPU, fleet's groups get stores from the bridge. Auto-parallel makes its groups in C++.
    uses_global_store = context.layout.auto or not context.device.is_cpu
    if uses_global_store and context.layout.world > 1:
        with tuning_new_sockets(context):  # before Paddle opens it on every interface
            core.create_or_get_global_tcp_store()
    if not context.device.is_cpu:
        return context.device.collectives
    groups.install(context).link_stages(_pipelines(context.layout))
    device_stubs.install(context.layout)
    if context.layout.auto:
        auto_parallel.install()
    return ON_CPU


def choose_master(context: RankContext) -> str:
    """Agree on a free port for Paddle's global store, in place of any that a launcher chose."""
    if context.rank == 0:
        _reserved.append(reserve_port(context.address))
        context.publish("master", "{}:{}".format(*_reserved[0].getsockname()))
    for inherited in ("MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(inherited, None)
    master = os.environ["PADDLE_MASTER"] = context.receive("master")
    return master


def _pipelines(layout: Layout) -> list[list[int]]:
    places = map(layout.coordinates, range(layout.world))
    firsts = (place for place in places if place["pp"] == 0)
    return [[layout.rank_at({**first, "pp": n}) for n in range(layout.pp)] for first in firsts]
