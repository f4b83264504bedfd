"""The Paddle code for the self-test's faults. `suite/selftest/faults.py` lists them all."""

import re
from typing import Any

import paddle
from paddle.distributed import fleet

from sameloss.common.models.decoder import EMBEDDING
from sameloss.common.spec.phase import Phase
from sameloss.common.state.slots import ACCUMULATORS, MASTER
from sameloss.suite.selftest.planting import after, at_first_batch_after_a_load, instead, skip
from sameloss.suite.selftest.shared import step_counts

OURS = "sameloss.paddle_cases.backend.training"
LOAD = f"{OURS}.trainer:Trainer.load"
PARALLEL = "paddle.distributed.fleet.meta_parallel"


def _of_rank_0(path: str) -> str:
    return re.sub(r"rank-\d+(?=\.\w+$)", "rank-0", path)


def _masters(trainer: Any) -> list[tuple[Any, Any]]:
    held = (trainer.local_shards.of(trainer.inner, n) for n in trainer.local_shards.parameters)
    return [(each[None], each[MASTER]) for each in held if MASTER in each]


def generator_not_restored(phase: Phase) -> None:
    skip(f"{OURS}.checkpoint:load_random_state")


def generator_consumed_by_the_loader(phase: Phase) -> None:
    at_first_batch_after_a_load(lambda: paddle.rand([1]))


def generator_of_rank_0_for_all(phase: Phase) -> None:
    instead(
        "paddle:load", lambda load, path: load(_of_rank_0(path) if ".pdstates" in path else path)
    )


def recompute_draws_new_masks(phase: Phase) -> None:
    instead(f"{OURS}.model:recompute", lambda f, *args: f(*args, preserve_rng_state=False))


def tied_copies_drift(phase: Phase) -> None:
    skip(f"{PARALLEL}:PipelineLayer.allreduce_shared_weight_gradients")


def tied_moments_restored_on_one_stage(phase: Phase) -> None:
    def forget(trainer: Any, *_: object) -> None:
        if trainer.context.pp_rank == phase.layout.pp - 1:
            trainer.allocate_state()
            for slot in map(ACCUMULATORS.get, ("exp_avg", "exp_avg_sq")):
                trainer.local_shards.accumulators(trainer.inner, EMBEDDING)[slot].tensor.zero_()

    after(LOAD, forget)


def optimizer_silently_empty(phase: Phase) -> None:
    skip(f"{OURS}.checkpoint:load_optimizer")


def optimizer_keys_collide(phase: Phase) -> None:
    """Each stage numbers its parameters from 0, so in one merged dictionary the first wins."""

    def load(original: Any, path: str) -> Any:
        return original(path) | original(_of_rank_0(path)) if ".pdopt" in path else original(path)

    instead("paddle:load", load)


def padding_enters_the_softmax(phase: Phase) -> None:
    def project(original: Any, x: Any, table: Any, _vocabulary: int, tp_size: int) -> Any:
        return original(x, table, table.shape[0] * tp_size, tp_size)

    instead(f"{OURS}.model:project", project)


def one_gradient_off_by_1e_4(phase: Phase) -> None:
    def hook(trainer: Any, *_: object) -> None:
        if (weight := trainer.local_shards.parameters.get("blocks.1.up.weight")) is not None:
            weight.register_hook(lambda gradient: gradient * (1 + 1e-4))

    after(f"{OURS}.trainer:Trainer.__init__", hook)


def gradients_rescaled_twice(phase: Phase) -> None:
    def step(original: Any, pipeline: Any) -> None:
        for parameter in pipeline.parameters():
            parameter.grad.detach().scale_(1 / pipeline.accumulate_steps)
        original(pipeline)

    instead(f"{PARALLEL}:PipelineParallel._optimizer_step", step)


def clip_by_one_stage(phase: Phase) -> None:
    module = "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer"
    skip(f"{module}:HybridParallelClipGrad._global_norm")


def masters_rebuilt_from_bf16(phase: Phase) -> None:
    def round_off(trainer: Any, *_: object) -> None:
        for weight, master in _masters(trainer):
            master.write(weight.read())

    after(LOAD, round_off)


def masters_not_refreshed(phase: Phase) -> None:
    """The load fills the bf16 weights, but the fp32 master weights keep their old values."""

    def load(original: Any, trainer: Any, *arguments: Any) -> None:
        stale = [master.read() for _, master in _masters(trainer)]
        original(trainer, *arguments)
        for (_, master), values in zip(_masters(trainer), stale, strict=True):
            master.write(values)

    instead(LOAD, load)


def rate_not_applied_after_loading(phase: Phase) -> None:
    after(
        LOAD, lambda trainer, *_: setattr(trainer.scheduler, "last_lr", phase.recipe.schedule.at(0))
    )


def step_count_advanced_by_saving(phase: Phase) -> None:
    """The save takes a step with no gradient, to create the optimizer's state."""

    def save(original: Any, trainer: Any, *arguments: Any) -> Any:
        trainer.restore(step_counts(phase, trainer.scheduler.last_epoch + 1))
        return original(trainer, *arguments)

    instead(f"{OURS}.trainer:Trainer.save", save)


def leftover_layer_dropped(phase: Phase) -> None:
    kept = phase.recipe.model.layers // phase.layout.pp * phase.layout.pp

    def body(original: Any, parallel: Any) -> list[Any]:
        opening, *blocks, closing = original(parallel)
        return [opening, *blocks[:kept], closing]

    instead(f"{OURS}.parallel:Parallel._body", body)


def layers_loaded_by_local_number(phase: Phase) -> None:
    def load(original: Any, layers: Any, path: str) -> None:
        start, layers._start_pos = layers._start_pos, 0
        original(layers, path)
        layers._start_pos = start

    instead(f"{PARALLEL}:PipelineLayer.set_state_dir", load)


def experts_saved_under_local_numbers(phase: Phase) -> None:
    """Every rank calls its own experts 0, 1 and so on, so one rank's stand for all of them."""

    def save(original: Any, state: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        group = fleet.get_hybrid_communicate_group().get_expert_parallel_group()
        for key, weight in state.items():
            if ".experts." in key:
                weight.local_tensor = weight.local_tensor.detach().clone()
                paddle.distributed.broadcast(weight.local_tensor, group.ranks[0], group)
        return original(state, *arguments, **options)

    instead("paddle.distributed:save_state_dict", save)


def balancing_bias_lost(phase: Phase) -> None:
    _leave_out_of_flex({name for name, row in phase.recipe.parameters.items() if row.is_buffer})


def frozen_weights_not_saved(phase: Phase) -> None:
    _leave_out_of_flex({name for name, row in phase.recipe.parameters.items() if not row.trains})


def _leave_out_of_flex(names: set[str]) -> None:
    def flex_state(original: Any, trainer: Any) -> dict[str, Any]:
        return {key: weight for key, weight in original(trainer).items() if key not in names}

    instead(f"{OURS}.checkpoint:flex_state", flex_state)


def expert_gradients_scaled_by_ep(phase: Phase) -> None:
    instead(f"{OURS}.experts:Experts._averaged", lambda _, _experts, weight: weight)


def norm_gradient_not_summed(phase: Phase) -> None:
    def mark(original: Any, split: Any, layer: Any) -> None:
        for name, part in layer.named_children():
            if "norm" not in name:
                original(split, part)

    instead(f"{OURS}.sequence:Split.mark", mark)


def tracker_not_restored(phase: Phase) -> None:
    skip(f"{OURS}.tracker:set_state")


def average_restarts_from_the_weights(phase: Phase) -> None:
    def restart(trainer: Any, *_: object) -> None:
        for name, average in trainer.average.held.items():
            average.write(trainer.local_shards.unrounded(trainer.inner, name).read())

    after(LOAD, restart)


def library_optimizer_not_loaded(phase: Phase) -> None:
    def load(original: Any, state: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if not any("moment1" in key for key in state):
            original(state, *arguments, **options)

    instead("paddle.distributed:load_state_dict", load)
