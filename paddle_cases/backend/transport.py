"""Preparing fleet's process groups: a device's own collectives, or gloo through the CPU bridge."""

import os
import socket

from paddle.base import core

from sameloss.paddle_cases.backend import device
from sameloss.paddle_cases.backend.cpu_bridge import auto_parallel, device_stubs, groups
from sameloss.suite.backend.context import RankContext, reserve_port
from sameloss.suite.worker.sockets import tuning_new_sockets

ON_CPU = "gloo with the CPU bridge"

_reserved: list[socket.socket] = []


def join(context: RankContext) -> str:
    """Set what `fleet.init` reads. The caller chooses the strategy, and so calls that itself."""
    if context.rank == 0:
        _reserved.append(reserve_port(context.address))
        context.publish("master", "{}:{}".format(*_reserved[0].getsockname()))
    master = context.receive("master")
    # Only the master's port is used. The other endpoints serve to count the ranks.
    endpoints = [
        master,
        *(f"{master.partition(':')[0]}:{n}" for n in range(1, context.layout.world)),
    ]
    for inherited in ("MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(inherited, None)
    os.environ.update(
        PADDLE_TRAINER_ID=str(context.rank),
        PADDLE_TRAINERS_NUM=str(context.layout.world),
        PADDLE_CURRENT_ENDPOINT=endpoints[context.rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_MASTER=master,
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
    groups.install(context)
    device_stubs.install(context)
    if context.layout.auto:
        auto_parallel.install()
    return ON_CPU
