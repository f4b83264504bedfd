"""Our trainer's workarounds for Torch's bugs. Each names the `test_known` case of its bug.

A fixed bug is worked around only in releases before the fix, so that a regression fails a case.
"""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import _attention
from torch.nn import functional
from torch.optim.optimizer import _default_to_fused_or_foreach

from sameloss.common.spec.recipe import Optimizer
from sameloss.suite.worker.workarounds import use
from sameloss.torch_cases.backend import SPLIT_BACKWARD

ALIGNMENT = 64  # bytes, of the memory that Torch allocates
LOGSUMEXP_ALIGNMENT = 32  # queries, in the memory-efficient attention kernel


def _before(release: str) -> bool:
    return bool(torch.__version__ < f"{release}.dev0")


def make_state_before_reading(allocate: Callable[[], None]) -> None:
    """Allocate an empty optimizer's state, or DCP fills it by taking a step, which then counts."""
    if use("reading_state_takes_no_step"):
        allocate()


def align(layers: torch.nn.Module) -> None:
    """Copy the weights that `from_pretrained` left in the mapped file, at unaligned addresses."""
    for weight in layers.parameters():
        own = getattr(weight, "_local_tensor", weight)
        if own.data_ptr() % ALIGNMENT and use("from_pretrained_aligns_its_weights"):
            own.data = own.data.clone()


def buckets_for(replicas: int) -> dict[str, Any]:
    """DDP's options that keep its buckets, which it regroups after the first step unless it looks
    for unused parameters. That changes the order of a sum, which matters from three terms up."""
    return {"find_unused_parameters": replicas > 2 and use("ddp_resumes_on_three_ranks")}


def planner_for(model_state: dict[str, Any]) -> Any:
    """Choose a load planner. The default drops a ShardedTensor that a rank has no shard of, and
    then misses its key."""
    sharded = (each for each in model_state.values() if isinstance(each, ShardedTensor))
    lacks_one = any(not each.local_shards() for each in sharded)
    flattens = not (lacks_one and use("rank_without_a_shard_loads"))
    return DefaultLoadPlanner(flatten_sharded_tensors=flattens)


class Whole:
    """Keeps DCP from taking a dictionary apart."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state


def keep_whole(state: dict[str, Any]) -> Any:
    """Protect a nested dictionary's keys, which DCP turns into text and does not turn back."""
    keys = (key for value in state.values() if isinstance(value, dict) for key in value)
    has_numbers = any(not isinstance(key, str) for key in keys)
    return Whole(state) if has_numbers and use("milestones_come_back_as_numbers") else state


def unwrapped(state: Any) -> Any:
    return state.state if isinstance(state, Whole) else state


def apart_by_type(parameters: list[Tensor], spec: Optimizer) -> list[list[Tensor]]:
    """Split parameters into groups that the multi-tensor kernels accept.

    They raise on a group with both plain tensors and DTensors. Before 2.9, the fused kernels also
    raise on DTensors of two meshes.
    """
    how, meshes = spec.implementation, set(map(_mesh, parameters))
    if how == "default":
        multi = spec.kind not in ("lamb", "muon") and any(
            _default_to_fused_or_foreach(parameters, False)
        )
        how = "foreach" if multi else "loop"
    if how == "loop" or len(meshes) == 1:
        return [parameters]
    by_type = None in meshes and use("foreach_takes_plain_and_distributed_tensors")
    spans = how == "fused" and _before("2.9") and len(meshes - {None}) > 1
    by_mesh = spans and use("fused_adam_spans_meshes")
    groups: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        mesh = _mesh(parameter)
        groups.setdefault(mesh if by_mesh else by_type and mesh is None, []).append(parameter)
    return list(groups.values())


def _mesh(parameter: Tensor) -> object:
    return parameter.device_mesh if isinstance(parameter, DTensor) else None


def make_fsdp2_average(module: Any, mesh: DeviceMesh) -> None:
    """Make FSDP2 divide by itself, since gloo's reduce-scatter sums when asked for the mean."""
    over_gloo = mesh.device_type == "cpu" and mesh.size() > 1
    if _before("2.9") and over_gloo and use("fsdp2_averages_gradients"):
        module.set_force_sum_reduction_for_comms(True)


def make_fsdp2_divide(module: Any, mesh: DeviceMesh) -> None:
    """Make FSDP2 apply its divide factor outside the reduction, since gloo cannot do it inside.

    From 2.10, a mesh of one rank reduces nothing, and there a forced sum would divide twice.
    """
    reduces = mesh.size() > 1 or _before("2.10")
    if mesh.device_type == "cpu" and reduces and use("fsdp2_divides_over_gloo"):
        module.set_force_sum_reduction_for_comms(True)


def unwrap_for_compiled_blocks(table: torch.nn.Module) -> None:
    """Copy a split table's output into a plain tensor. From 2.12, a compiled block loses the
    gradient of a collective's result, which is what that table gives."""
    if not _before("2.12") and use("compiled_block_passes_its_gradient"):
        table.register_forward_hook(lambda _table, _tokens, output: output.clone())


def resharding_for(schedule: str) -> dict[str, bool]:
    """FSDP2's options for a block. A backward pass that is split in two looks for the gradients of
    the parameters that a module has at that moment, and misses those of a block that resharded."""
    keeps = schedule in SPLIT_BACKWARD and use("zero_bubble_keeps_fsdp2_gradients")
    return {"reshard_after_forward": False} if keeps else {}


def goes_through_a_plain_optimizer(optimizer: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, on which DCP's `get_optimizer_state_dict` raises."""
    return isinstance(optimizer, ZeroRedundancyOptimizer) and use("zero_describes_its_state")


def teach_ring_attention_the_cpu_kernel(mesh: DeviceMesh) -> None:
    """Add the rule that context parallelism lacks for the CPU's attention kernel. It hands that
    kernel to Torch's own ring attention."""
    if not (mesh.device_type == "cpu" and use("context_parallel_runs_on_cpu")):
        return
    ring: Any = importlib.import_module(
        "torch.distributed.tensor.experimental._context_parallel._attention"
    )
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

    def around_the_ring(kernel: Any, arguments: Any, options: Any) -> tuple[DTensor, ...]:
        tensors = [each.to_local() for each in arguments if isinstance(each, DTensor)]
        run = ring._templated_ring_attention
        if kernel is backward:
            run, tensors = (
                ring._templated_ring_attention_backward,
                [tensors[0], "grad_out", *tensors[1:]],
            )
        dropout_p, is_causal = arguments[-2:]
        results = run(
            mesh.get_group(),
            2,
            kernel,
            *tensors,
            is_causal=is_causal,
            dropout_p=dropout_p,
            **options,
        )
        return tuple(
            DTensor.from_local(each.contiguous(), mesh, [Shard(2)], run_check=False)
            for each in results
        )

    ring.custom_ops |= dict.fromkeys((forward, backward), around_the_ring)


def hide_padding_from_ring_attention() -> None:
    """Cut the padding off the log-sum-exp after each forward kernel, and restore it for backward.

    CUDA's kernel for fp32 adds that padding, and the ring takes it for queries.
    """
    # The ring has moved to another module, along with this function.
    ring: Any = importlib.import_module(_attention.context_parallel_unshard.__module__)
    forward, backward = ring._templated_ring_attention, ring._templated_ring_attention_backward
    pads = False

    def trimming(kernel: Any, query: Tensor, *args: Any, **options: Any) -> tuple[Any, ...]:
        nonlocal pads
        output, logsumexp, *rest = kernel(query, *args, **options)
        if logsumexp.size(2) > query.size(2) and use("ring_attention_takes_any_length"):
            pads, logsumexp = True, logsumexp[:, :, : query.size(2)]
        return output, logsumexp, *rest

    def padding(kernel: Any, *, logsumexp: Tensor, **options: Any) -> Any:
        if pads:
            missing = -logsumexp.size(2) % LOGSUMEXP_ALIGNMENT
            logsumexp = functional.pad(logsumexp, (0, missing), value=torch.inf)
        return kernel(logsumexp=logsumexp, **options)

    def with_kernel_in(wrapper: Any, run: Any) -> Any:
        return lambda group, dim, kernel, *args, **options: run(
            group, dim, partial(wrapper, kernel), *args, **options
        )

    ring._templated_ring_attention = with_kernel_in(trimming, forward)
    ring._templated_ring_attention_backward = with_kernel_in(padding, backward)


def generator_for_a_loader() -> torch.Generator | None:
    """Give a loader its own generator, or each iterator draws a seed from dropout's on a CPU."""
    return torch.Generator() if use("resumed_loader_draws_nothing") else None


def make_dualpipe_v_average(schedule: Any, stages: list[Any], micro_batches: int) -> None:
    """Divide the gradients that DualPipeV leaves undivided if a stage's last backward is split."""
    is_faulty = _before("2.10") and type(schedule).__name__ == "ScheduleDualPipeV"
    if not (is_faulty and schedule.scale_grads and use("dualpipe_v_averages_gradients")):
        return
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
        """Keep the RNG state: shape inference runs dropout, which would advance a loaded state."""
        stage: Any = getattr(self.submod, "module", self.submod)  # DDP's
        draws = _before("2.12") and stage.training and stage.model.dropout
        if not (draws and use("shape_inference_draws_nothing")):
            return super()._shape_inference(*arguments, **options)
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type):
            return super()._shape_inference(*arguments, **options)

    def _compute_outputs(self, *arguments: Any, **options: Any) -> Any:
        """Keep DDP out of the pass that finds the shapes, or it waits for that pass's gradients."""
        is_ddp = isinstance(self.submod, torch.nn.parallel.DistributedDataParallel)
        with self.submod.no_sync() if is_ddp and use("pipeline_takes_ddp") else nullcontext():
            return super()._compute_outputs(*arguments, **options)

    def scale_grads(self, grad_scale_factor: int) -> None:
        """Sum each Partial gradient first, since dividing one in place does nothing, or raises."""
        for parameter in self.submod.parameters() if _before("2.11") else ():
            grad = parameter.grad
            is_partial = isinstance(grad, DTensor) and any(p.is_partial() for p in grad.placements)
            if is_partial and use("partial_gradient_divides_in_place"):
                parameter.grad = grad.redistribute(placements=parameter.placements)
        super().scale_grads(grad_scale_factor)

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """Drop the warm-up messages that fail over gloo. Stages send them only to set NCCL up.

        gloo fails on one of the wrong dtype, and on one from a rank to itself at the turn of a V.
        """
        messages = list(super()._get_init_p2p_neighbors_ops())
        if not (_before("2.12") and self.device.type == "cpu"):
            return messages
        if len({each.tensor.dtype for each in messages}) > 1 and use("pipeline_starts_over_gloo"):
            return []
        to_others = [each for each in messages if each.group_peer != self.group_rank]
        sends_to_itself = len(to_others) < len(messages)
        return to_others if sends_to_itself and use("v_schedule_starts_over_gloo") else messages

    @staticmethod
    def _contiguous(_stage: object, _inputs: object, output: Tensor) -> Tensor:
        """The stage expects the strides of a contiguous copy, and refuses any others."""
        if not output.is_contiguous() and use("stage_may_return_a_slice"):
            return output.contiguous()
        return output
