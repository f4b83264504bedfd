"""Stands in for the one collective that auto-parallel needs and that has no CPU kernel."""

from collections.abc import Callable
from typing import Any

import paddle.distributed as dist

from sameloss.paddle_cases.backend.cpu_bridge import patch
from sameloss.suite.worker.workarounds import unproven

REDUCE_SCATTER = "auto-parallel's reduce-scatter, for which the CPU bridge all-reduces and slices"


def install() -> None:
    patch("paddle.base.core:reshard", _without_reduce_scatter)


def _without_reduce_scatter(reshard: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Take an axis from Partial to Shard by way of Replicate. Paddle itself does both steps."""

    def in_two_steps(tensor: Any, target: Any) -> Any:
        split_axes = {axis for axes in target.multi_dims_mapping for axis in axes}
        placements = [
            dist.Replicate() if each.is_partial() and axis in split_axes else each
            for axis, each in enumerate(tensor.placements)
        ]
        if placements != tensor.placements:
            unproven(REDUCE_SCATTER)
            tensor = dist.reshard(tensor, tensor.process_mesh, placements)
        return reshard(tensor, target)

    return in_two_steps
