"""What our trainer does about Torch's bugs. Each is declared under the name of its known case.

A bug that a release has fixed is worked around only before that release, so that its return shows.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining
from torch.distributed.tensor import DTensor

from sameloss.suite.worker.place import Place
from sameloss.suite.worker.workarounds import declare


def _before(release: str) -> bool:
    return bool(torch.__version__ < f"{release}.dev0")


def apart_by_type(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """The multi-tensor kernels raise on a group that has both plain tensors and DTensors. Before
    2.9, the fused ones also raise on DTensors of two meshes."""
    groups: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        mesh = _mesh(parameter)
        groups.setdefault(mesh if _before("2.9") else mesh is None, []).append(parameter)
    return list(groups.values())


def declare_groups(optimizer: torch.optim.Optimizer, implementation: str) -> None:
    """The loop takes any group, so only the others rest on `apart_by_type`."""
    meshes = {_mesh(each) for group in optimizer.param_groups for each in group["params"]}
    if implementation != "loop" and None in meshes and len(meshes) > 1:
        declare("foreach_takes_plain_and_distributed_tensors")
    if implementation == "fused" and _before("2.9") and len(meshes - {None}) > 1:
        declare("fused_adam_spans_meshes")


def _mesh(parameter: Tensor) -> object:
    return parameter.device_mesh if isinstance(parameter, DTensor) else None


def make_fsdp2_average(module: Any, place: Place) -> None:
    """gloo's reduce-scatter sums when it is asked for the mean, so FSDP2 must divide by itself."""
    if _before("2.9") and place.device.is_cpu and place.layout.dp > 1:
        declare("fsdp2_averages_gradients")
        module.set_force_sum_reduction_for_comms(True)


def make_dualpipe_v_average(schedule: Any, stages: list[Any], micro_batches: int) -> None:
    """It does not divide the gradients of a stage whose last backward pass is split in two."""
    if not (_before("2.10") and type(schedule).__name__ == "ScheduleDualPipeV"):
        return
    declare("dualpipe_v_averages_gradients")
    step, schedule.scale_grads = schedule.step, False

    def step_and_divide(*arguments: Any, **options: Any) -> Any:
        outputs = step(*arguments, **options)
        for stage in stages:
            stage.scale_grads(micro_batches)
        return outputs

    schedule.step = step_and_divide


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
