"""Puts the CPU bridge under a user's own trainer, for `sameloss check --cpu-bridge`.

The suite knows a rank's layout before it starts. Here nothing is known when Paddle is imported, so
every stub goes in, and the ranks meet only when the trainer asks for a process group.
"""

import importlib.util
import os
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import fleet

from sameloss.common.spec.layout import Layout
from sameloss.paddle_cases.backend import transport
from sameloss.paddle_cases.backend.cpu_bridge import (
    OVERLAPPING,
    auto_parallel,
    device_stubs,
    gpu_calls,
    groups,
    kernels,
    patch,
)
from sameloss.paddle_cases.backend.library import shims
from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker.sockets import tuning_new_sockets
from sameloss.suite.worker.workarounds import unproven

GPU = "the GPU's kernels, generators and collectives, since the CPU and gloo stand in for them"


def install(folder: Path) -> str:
    """Return the name of the transport, or "" in a process that has a device."""
    if paddle.get_device() != "cpu":
        return ""
    unproven(GPU)
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # With no device to give out, Paddle's launcher still starts a rank for each one in --gpus.
    launcher = "paddle.distributed.launch.context.device:Device"
    patch(f"{launcher}.get_selected_devices", lambda _: lambda *_: [])
    device_stubs.install_for_all()
    gpu_calls.install()
    kernels.install()
    auto_parallel.install()
    joined = cache(partial(_join, folder, paddle.base.core.create_or_get_global_tcp_store))
    patch("paddle.base.core:create_or_get_global_tcp_store", lambda _: lambda: joined()[1])
    patch(f"{device_stubs.FLEET}:init", partial(_linking_stages, lambda: joined()[0]))
    if importlib.util.find_spec("paddleformers"):
        shims.satisfy_imports()
    return transport.ON_CPU


def _join(folder: Path, open_store: Callable[[], Any]) -> tuple[groups.Groups, Any]:
    """Meet the other ranks, and return the groups and the global store."""
    place = paddle.distributed.ParallelEnv()
    # One command may launch several jobs, each with endpoints of its own.
    folder /= "job-" + (place.trainer_endpoints[0] or os.environ.get("PADDLE_MASTER", ""))
    (folder / "rendezvous").mkdir(parents=True, exist_ok=True)
    context = RankContext(place.rank, Layout(dp=place.world_size), folder)
    transport.choose_master(context)
    with tuning_new_sockets(context):
        store = open_store()
    return groups.install(context), store


def _linking_stages(joined: Callable[[], groups.Groups], original: Any) -> Any:
    @wraps(original)
    def init(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        if paddle.distributed.get_world_size() > 1:
            joined().link_stages(result._hcg.topology().get_comm_list("pipe"))
        configs = fleet.fleet._user_defined_strategy.hybrid_configs
        pipeline, sharding = configs["pp_configs"], configs["sharding_configs"]
        if pipeline.dp_comm_overlap or pipeline.sharding_comm_overlap or sharding.comm_overlap:
            unproven(OVERLAPPING)
        return result

    return init
