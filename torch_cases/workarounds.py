"""What our trainer does about Torch's bugs. Each is declared under the name of its known case.

A bug that a release has fixed is worked around only before that release, so that its return shows.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining
from torch.distributed.tensor import DTensor

from sameloss.suite.worker.workarounds import declare


def _before(release: str) -> bool:
    return bool(torch.__version__ < f"{release}.dev0")


def apart_by_type(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """The multi-tensor kernels raise on a group that has both plain tensors and DTensors."""
    by_type: dict[bool, list[Tensor]] = {}
    for parameter in parameters:
        by_type.setdefault(isinstance(parameter, DTensor), []).append(parameter)
    return list(by_type.values())


def declare_groups(optimizer: torch.optim.Optimizer, implementation: str) -> None:
    """The loop takes mixed groups, so only the others rest on `apart_by_type`."""
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if implementation != "loop" and len(apart_by_type(parameters)) > 1:
        declare("foreach_takes_plain_and_distributed_tensors")


class PipelineStage(pipelining.PipelineStage):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if _before("2.12"):
            self.submod.register_forward_hook(self._contiguous)

    def _shape_inference(self, *arguments: Any, **options: Any) -> Any:
        """It runs the model, whose dropout would draw from the generator that was just loaded."""
        if not (_before("2.12") and self.submod.training and self.submod.model.dropout):
            return super()._shape_inference(*arguments, **options)
        declare("shape_inference_draws_nothing")
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type):
            return super()._shape_inference(*arguments, **options)

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """Stages greet their neighbours to set NCCL up. gloo needs none of that, and it fails on
        a greeting of the wrong type, or on one from a rank to itself at the turn of a V."""
        greetings = list(super()._get_init_p2p_neighbors_ops())
        if not (_before("2.12") and self.device.type == "cpu"):
            return greetings
        if len({each.tensor.dtype for each in greetings}) > 1:
            declare("pipeline_starts_over_gloo")
            return []
        if any(each.group_peer == self.group_rank for each in greetings):
            declare("v_schedule_starts_over_gloo")
        return [each for each in greetings if each.group_peer != self.group_rank]

    @staticmethod
    def _contiguous(_stage: object, _inputs: object, output: Tensor) -> Tensor:
        """The stage expects the strides of a contiguous copy, and refuses any others."""
        if not output.is_contiguous():
            declare("stage_may_return_a_slice")
        return output.contiguous()
