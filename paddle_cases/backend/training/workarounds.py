"""Our trainer's workarounds for Paddle's bugs. Each names the `test_known` case of its bug."""

import functools
import importlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn, optimizer
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3
from paddle.nn import functional

from sameloss.common.checkpoint.formats import paddle_state
from sameloss.common.spec.layout import Layout
from sameloss.common.state.slots import POWERS
from sameloss.paddle_cases.backend import sharding_of
from sameloss.paddle_cases.backend.live.shards import LocalShard
from sameloss.suite.worker.workarounds import use


def let_the_scaler_print() -> None:
    """Let the loss scaler print `float(scale)` at a skipped step: from NumPy 2.4 that raises."""
    try:
        float(paddle.ones([1]))
    except TypeError:
        if use("float_of_one_element"):
            paddle.Tensor.__float__ = lambda tensor: float(tensor.item())


def avoids_pipeline_layer(layout: Layout) -> bool:
    """Whether to avoid PipelineLayer: with one stage, fleet never averages its gradients."""
    return layout.pp == 1 and (
        layout.dp == 1 or bool(sharding_of(layout)) or use("one_stage_averages_gradients")
    )


def count_tied_weight_once(weight: Tensor, is_first: bool) -> None:
    """Mark a tied weight's second copy. fleet fails to, and its clip then counts it twice."""
    if use("clip_counts_tied_weights_once"):
        weight.is_firstly_shared = is_first


def mark_tied_slices(sharder: Any) -> None:
    """Copy `is_firstly_shared` to the slices that V2 clips, since V2 does not."""
    for weight in sharder._parameter_list:
        if hasattr(weight, "is_firstly_shared") and use("v2_clip_counts_tied_weights_once"):
            sharder._slice_params[weight.name].is_firstly_shared = weight.is_firstly_shared


def make_slices_early(sharder: Any, layout: Layout) -> None:
    """Make V2's slices now: it sums only existing ones over `sep`, and makes them after one sum."""
    if layout.cp > 1 and layout.ep == 1 and use("v2_sums_the_first_step_over_sep"):
        sharder._assign_slice_grad()


def clear_padding(sharder: Any) -> None:
    """Zero V2's gradients: after an overflow the clip leaves NaN in their padding for good."""
    if use("v2_recovers_from_an_overflow"):
        for buffer in sharder._comm_buffer_list:
            buffer.grad_storage.zero_()


def slice_tied_weight_alike(pipeline: Any) -> None:
    """Give each parameter a buffer of its own, so that the slices of a tied weight agree.

    With overlap, two stages add up a tied gradient after each has reduced a slice of it.
    """
    if pipeline._sharding_comm_overlap and use("overlap_sums_tied_gradients"):
        group, steps = pipeline.sharding_group, pipeline.accumulate_steps
        register = fleet.meta_parallel.PipelineParallel.register_allreduce_overlap_hook
        register(pipeline, pipeline._layers, group, steps, dp=False, group_size=1)


def sums_norm_by_axis(layout: Layout) -> bool:
    """Whether to sum the norm by axis: under TP the clip's group wrongly has CP or EP ranks too."""
    if layout.tp > 1 and layout.ep > 1:
        return use("clip_counts_split_weights_once_beside_experts")
    return layout.tp > 1 and layout.cp > 1 and use("clip_counts_split_weights_once_under_sep")


def scale_outside_frozen_norms(layers: nn.Layer) -> None:
    """Apply a frozen LayerNorm weight outside the norm, whose gradient on a CPU leaves it out."""
    for norm in layers.sublayers():
        is_hit = isinstance(norm, nn.LayerNorm) and not norm.weight.trainable
        if is_hit and use("frozen_norm_passes_its_gradient"):
            norm.forward = MethodType(_norm_then_scale, norm)


def _norm_then_scale(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1], epsilon=norm._epsilon) * norm.weight + norm.bias


def release_frozen_weights(stage3: Any) -> None:
    """Release the frozen weights that stage 3 gathers for the backward pass and keeps for good."""
    frozen = [weight for weight in stage3.parameters() if not weight.trainable]
    if frozen and use("stage3_releases_frozen_weights"):
        flow = stage3._task_flow
        gathered = [weight for weight in frozen if weight.name in flow.full_param]
        for weight in gathered:
            flow.full_param[weight.name][1].wait()
            weight.use_count = 1
        group_sharded_stage3._release_param(gathered, stage3._param2buffer, stage3._rank, flow)


def avoids_parameter_groups() -> bool:
    """Whether to set decay for each parameter, since Paddle clips each group by its own norm."""
    return use("clip_spans_parameter_groups")


def lamb_for(parameters: Iterable[Tensor]) -> Any:
    is_split = any(parameter.is_distributed for parameter in parameters)
    return WholeTensorLamb if is_split and use("lamb_takes_whole_norms") else optimizer.Lamb


class WholeTensorLamb(optimizer.Lamb):
    """LAMB that scales a tensor-parallel weight's update to the whole tensor's trust ratio.

    Paddle's takes that ratio from the norms of this rank's shard alone.
    """

    def _append_optimize_op(self, block: Any, param_and_grad: tuple[Tensor, Tensor]) -> None:
        weight = param_and_grad[0]
        if not weight.is_distributed or self._exclude_from_weight_decay_fn(weight):
            super()._append_optimize_op(block, param_and_grad)
            return
        master = self._master_weights.get(weight.name, weight)
        names = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")
        mean, square, *powers = (self._get_accumulator_master(name, weight) for name in names)
        before, corrections = master.detach().clone(), [1 - power.item() for power in powers]
        super()._append_optimize_op(block, param_and_grad)  # for the moments
        change = mean / corrections[0] / ((square / corrections[1]).sqrt() + self._epsilon)
        change += self._lamb_weight_decay * before
        squares = paddle.stack([before.square().sum(), change.square().sum()])
        dist.all_reduce(
            squares, group=fleet.get_hybrid_communicate_group().get_model_parallel_group()
        )
        master.set_value(before - self.get_lr() * (squares[0] / squares[1]).sqrt() * change)
        weight.set_value(master.astype(weight.dtype))


def avoids_layer_files() -> bool:
    """Whether to save by flex, since `PipelineLayer.save_state_dict` raises under DualPipeV."""
    return use("dualpipe_v_saves")


def make_state_to_load_into(allocate: Callable[[], None]) -> None:
    """Allocate a fresh optimizer's state, since a flex load fills only the tensors that exist."""
    if use("flex_load_fills_a_fresh_optimizer"):
        allocate()


@contextmanager
def joining_flat_shards(folder: Path) -> Iterator[None]:
    """Grow every flat shard to the whole of its tensor while a flex load reshards.

    Flex grows each to a box, and fills that only from others that grew. A neighbour that was a box
    already is then overwritten with zeros.
    """
    loader = importlib.import_module("paddle.distributed.flex_checkpoint.dcp.load_state_dict")
    smallest_box = loader.minimal_nd_slice

    def is_box(shard: Any) -> bool:
        start, stop = shard.flattened_range
        edges = smallest_box(shard.local_shape, start, stop)[0]
        return bool(math.prod(high - low for low, high in edges) == stop - start)

    @functools.cache
    def is_hit() -> bool:
        tensors = paddle.load(str(next(folder.glob("*.metadata")))).state_dict_metadata.values()
        mixed = (len({is_box(s) for s in shards if s.is_flattened}) > 1 for shards in tensors)
        return any(mixed) and use("flex_joins_flat_shards")

    def box(shape: tuple[int, ...], start: int, stop: int) -> Any:
        return smallest_box(shape, *((0, math.prod(shape)) if is_hit() else (start, stop)))

    vars(loader)["minimal_nd_slice"] = box
    try:
        yield
    finally:
        vars(loader)["minimal_nd_slice"] = smallest_box


def needs_our_description(inner: Any) -> bool:
    """Whether it lacks `sharded_state_dict`, which only AdamW has. Sharded optimizers copy that."""
    return not isinstance(inner, optimizer.AdamW) and use("every_optimizer_describes_its_state")


def describe_state(name: str, held: Mapping[str, LocalShard], weight: Any) -> dict[str, Any]:
    """Describe a parameter's accumulators for a flex checkpoint, split like its `weight`."""
    described = {}
    for accumulator, shard in held.items():
        key = paddle_state.flex_key(name, accumulator)
        if accumulator in POWERS:
            described[key] = dist.ShardedWeight(key, shard.tensor, (1,), (1,), (0,))
        else:
            described |= describe_like(key, shard, weight)
    return described


def describe_like(key: str, shard: LocalShard, weight: Any) -> dict[str, Any]:
    """Describe a tensor that is all of this rank's `weight`, or a flat slice of that."""
    (region, tensor), place = shard, (weight.local_shape, weight.global_shape, weight.global_offset)
    if not region.flat:
        return {key: dist.ShardedWeight(key, tensor, *place)}
    # Unlike `region`, flex counts the padding rows of a token table.
    start = region.flat[0]
    stop = min(start + tensor.shape[0], math.prod(weight.local_shape))
    if stop <= start:
        return {}
    own = tensor._slice(0, stop - start)
    return {key: dist.ShardedWeight(key, own, *place, True, slice(start, stop))}


def without_empty_slices(state: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the empty slices that stage 3 describes, since a load then loses the rest."""
    empty = {key for key, weight in state.items() if 0 in weight.local_tensor.shape}
    left_out = empty if empty and use("stage3_restores_a_small_parameter") else set()
    return {key: weight for key, weight in state.items() if key not in left_out}


def copy_what_is_on_the_host(weights: Iterable[Any]) -> None:
    """Copy the tensors that are on the host, so that a background save gets a true snapshot.

    Paddle's snapshot calls `cpu()`, which does not copy them. This matters on a device too, since
    Adam keeps its powers of beta on the host.
    """
    for weight in weights:
        if weight.local_tensor.place.is_cpu_place() and use("background_save_takes_a_snapshot"):
            weight.local_tensor = weight.local_tensor.detach().clone()


def require_written(writers: Iterable[Any]) -> None:
    """Raise if a background save's writer failed, which Paddle's wait only logs."""
    if use("failed_background_save_raises"):
        for code in filter(None, (writer.exitcode for writer in writers)):
            raise OSError(f"the process that writes the checkpoint ended with {code}")
