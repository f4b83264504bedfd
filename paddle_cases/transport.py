"""Preparing fleet's process groups: a device's own collectives, or gloo through the CPU bridge."""

import os
import socket

from paddle.base import core

from sameloss.paddle_cases import device
from sameloss.paddle_cases.bridge import answers, groups
from sameloss.suite.worker.place import Place, reserve_port
from sameloss.suite.worker.sockets import tuning_new_sockets

ON_CPU = "gloo with the CPU bridge"

_reserved: list[socket.socket] = []


def join(place: Place) -> str:
    """Set what `fleet.init` reads. The caller chooses the strategy, and so calls that itself."""
    if place.rank == 0:
        _reserved.append(reserve_port(place.address))
        place.publish("master", "{}:{}".format(*_reserved[0].getsockname()))
    master = place.receive("master")
    # Only the master's port is used. The other endpoints serve to count the ranks.
    endpoints = [master, *(f"{master.partition(':')[0]}:{n}" for n in range(1, place.layout.world))]
    for inherited in ("MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(inherited, None)
    os.environ.update(
        PADDLE_TRAINER_ID=str(place.rank),
        PADDLE_TRAINERS_NUM=str(place.layout.world),
        PADDLE_CURRENT_ENDPOINT=endpoints[place.rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_MASTER=master,
        PADDLE_DISTRI_BACKEND=place.device.collectives,
    )
    os.environ[f"FLAGS_selected_{place.device.type}s"] = str(place.device.index)
    device.prepare(place)
    if not place.device.is_cpu:
        if place.layout.world > 1:  # fleet would open it in a moment, on every interface
            with tuning_new_sockets(place):
                core.create_or_get_global_tcp_store()
        return place.device.collectives
    groups.install(place)
    answers.install(place)
    return ON_CPU
