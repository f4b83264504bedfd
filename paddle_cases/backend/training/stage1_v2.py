"""Sharding stage 1 V2, in which each rank steps on a slice of one flat buffer of parameters."""

from typing import Any

from paddle import Tensor, nn
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

from sameloss.common.spec.layout import Layout
from sameloss.paddle_cases.backend import OVERLAP, V2, sharding_of
from sameloss.suite.backend.trainer import Unsupported


def require_buffers(_context: object = None) -> None:
    """Raise Unsupported if fleet has no fused buffers for this device. A `Call` may name this."""
    try:
        tensor_fusion_helper.get_current_device_type()
    except AssertionError as error:  # it knows only some plug-ins
        raise Unsupported(f"stage 1 V2 needs fleet's fused buffers: {error}") from None


def configure(strategy: Any, layout: Layout, micro_batches: int) -> None:
    require_buffers()
    options = strategy.hybrid_configs["sharding_configs"]
    options.split_param = True
    if sharding_of(layout) == OVERLAP and layout.pp > 1:
        strategy.hybrid_configs["pp_configs"].sharding_comm_overlap = True
    elif sharding_of(layout) == OVERLAP:
        options.comm_overlap, options.accumulate_steps = True, micro_batches


def is_used(layout: Layout) -> bool:
    return sharding_of(layout) in (V2, OVERLAP)


def with_main_grad(layers: nn.Layer, optimizer: Any) -> Any:
    """Accumulate gradients in each parameter's fp32 `main_grad`."""
    for parameter in layers.parameters():
        if parameter.stop_gradient:
            parameter.main_grad = None  # so that it gets no hook
    MixPrecisionLayer(layers)  # it only adds the hooks, and its `dtype` is never read
    return MixPrecisionOptimizer(optimizer)


class Slices:
    """This rank's slices, read from a live `DygraphShardingOptimizerV2`."""

    def __init__(self, sharder: Any) -> None:
        self._sharder = sharder
        sharder._collect_comm_buffers()  # those of a pipeline that overlaps
        self._started_early = False
        for buffer in sharder._comm_buffer_list:
            self._observe(buffer)

    def _observe(self, buffer: Any) -> None:
        """Only the hooks of the backward pass call `comm_grads`. The step has its own way."""
        start = buffer.comm_grads

        def observed() -> None:
            self._started_early = True
            start()

        buffer.comm_grads = observed

    def parameters(self) -> list[Tensor]:
        """The slices as parameters. V2 itself gives them their memory only in its first step."""
        self._sharder._assign_slice_grad()
        return [each for each in self._sharder._local_parameter_list if each._is_initialized()]

    def describe(self, has_stepped: bool) -> str:
        sharder = self._sharder
        is_set_up = sharder.comm_overlap or sharder.pp_overlap
        overlaps = self._started_early if has_stepped else is_set_up
        return type(sharder).__name__ + (" with overlap" if overlaps else "")
