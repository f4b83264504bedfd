"""The PyTorch code for the self-test's faults. `suite/selftest/faults.py` lists them all."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from sameloss.common.spec.phase import Phase
from sameloss.suite.selftest.planting import after, at_first_batch_after_a_load, instead, skip
from sameloss.torch_cases.backend import device
from sameloss.torch_cases.backend.live.tensors import is_8_bit, local

OURS = "sameloss.torch_cases.backend.training"
LOAD = f"{OURS}.trainer:Trainer.load"
LIBRARY = "sameloss.torch_cases.backend.library.trainer:Trainer"


def generator_not_restored(phase: Phase) -> None:
    skip(f"{device.__name__}:set_random_state")


def generator_consumed_by_the_loader(phase: Phase) -> None:
    seen_contexts = []
    after(LOAD, lambda trainer, *_: seen_contexts.append(trainer.context))
    at_first_batch_after_a_load(lambda: torch.rand(1, device=device.device_of(seen_contexts[0])))


def generator_of_rank_0_for_all(phase: Phase) -> None:
    """Give every rank the generator of rank 0, as when all save theirs under one key."""

    def share(trainer: Any, *_: object) -> None:
        random_state = device.random_state(trainer.context)
        torch.distributed.broadcast(random_state, 0)
        device.set_random_state(trainer.context, random_state)

    after(LOAD, share)


def recompute_draws_new_masks(phase: Phase) -> None:
    instead(
        f"{OURS}.model:checkpoint", lambda f, *args, **kw: f(*args, **kw, preserve_rng_state=False)
    )


def tied_copies_drift(phase: Phase) -> None:
    skip(f"{OURS}.parallel:Parallel.sum_tied_gradients")


def tied_moments_restored_on_one_stage(phase: Phase) -> None:
    def forget(trainer: Any, *_: object) -> None:
        if trainer.stages[-1].is_last:
            for slot in ("exp_avg", "exp_avg_sq"):
                trainer.optimizers[-1].state[trainer.stages[-1].embed.weight][slot].zero_()

    after(LOAD, forget)


def optimizer_silently_empty(phase: Phase) -> None:
    """Keep only the settings, as `dcp.load` into a fresh optimizer's `state_dict()` does."""
    after(LOAD, lambda trainer, *_: [each.state.clear() for each in trainer.optimizers])


def optimizer_keys_collide(phase: Phase) -> None:
    """Groups that are keyed by position end up with another group's settings."""

    def collide(trainer: Any, *_: object) -> None:
        first, *others = trainer.param_groups()
        for group in others:
            group["weight_decay"] = first["weight_decay"]

    after(LOAD, collide)


def scales_of_8_bit_state_not_restored(phase: Phase) -> None:
    """The load brings back the codes, and leaves out the tensor of scales beside them."""

    def forget(trainer: Any, *_: object) -> None:
        for slots in trainer.optimizers[0].state.values():
            for moment in filter(is_8_bit, map(local, slots.values())):
                moment.scale.zero_()

    after(LOAD, forget)


def float8_silently_off(phase: Phase) -> None:
    skip("torchao.float8:convert_to_float8_training")


def rowwise_scales_fall_back_to_tensorwise(phase: Phase) -> None:
    instead("torchao.float8:Float8LinearConfig.from_recipe_name", lambda f, _: f("tensorwise"))


def moments_silently_stay_fp32(phase: Phase) -> None:
    instead("torchao.optim:AdamW8bit._subclass_zeros", lambda _, __, p, *___: torch.zeros_like(p))


def mean_over_replicas_off_by_1e_4(phase: Phase) -> None:
    def scale(parallel: Any) -> None:
        for parameter in parallel.stages[0].parameters():
            local(parameter.grad).mul_(1 + 1e-4)

    if phase.layout.dp > 1:
        after(f"{OURS}.parallel:Parallel.place_gradients", scale)


def one_gradient_off_by_1e_4(phase: Phase) -> None:
    def hook(trainer: Any, *_: object) -> None:
        if weight := [
            p for n, p in trainer.stages[0].named_parameters() if n == "blocks.1.up.weight"
        ]:
            weight[0].register_hook(lambda gradient: gradient * (1 + 1e-4))

    after(f"{OURS}.trainer:Trainer.__init__", hook)


def gradients_rescaled_twice(phase: Phase) -> None:
    target = "torch.distributed.pipelining.stage:_PipelineStageBase.scale_grads"
    instead(target, lambda scale, stage, factor: scale(stage, factor * factor))


def clip_by_one_stage(phase: Phase) -> None:
    def clip(_: Any, parallel: Any, limit: float) -> None:
        torch.nn.utils.clip_grad_norm_(parallel.stages[0].parameters(), limit)

    instead(f"{OURS}.optimizer:clip_gradients", clip)


def masters_rebuilt_from_bf16(phase: Phase) -> None:
    def round_off(trainer: Any, *_: object) -> None:
        for master in map(local, trainer.stages[0].parameters()):
            master.copy_(master.bfloat16())

    if phase.recipe.precision != "fp32":
        after(LOAD, round_off)


def masters_not_refreshed(phase: Phase) -> None:
    """The load fills a copy of the weights, and the fp32 masters keep their old values."""

    def copies(collect: Any, trainer: Any) -> dict[str, Any]:
        return {name: weight.clone() for name, weight in collect(trainer).items()}

    if phase.recipe.precision != "fp32":
        instead(f"{OURS}.checkpoint:collect_model", copies)
        skip(f"{OURS}.checkpoint:load_model")


def rate_not_applied_after_loading(phase: Phase) -> None:
    def reset(trainer: Any, *_: object) -> None:
        for group in trainer.param_groups():
            group["lr"] = phase.recipe.schedule.at(0)

    after(LOAD, reset)


def step_count_advanced_by_saving(phase: Phase) -> None:
    """The optimizer's state is left to be created lazily, so DCP takes a step to fill it."""
    skip(f"{OURS}.workarounds:make_state_before_reading")


def leftover_layer_dropped(phase: Phase) -> None:
    def split(original: Any, layers: int, parts: int) -> list[range]:
        return [part[: layers // parts] for part in original(layers, parts)]

    instead(f"{OURS}.parallel:split_layers", split)


def layers_loaded_by_local_number(phase: Phase) -> None:
    def load(original: Any, trainer: Any, folder: Any, *arguments: Any) -> None:
        original(trainer, folder, *arguments)
        first = int(next(iter(trainer.stages[0].blocks)))
        renamed = {
            "model." + re.sub(r"\d+", lambda number: str(int(number[0]) - first), name): weight
            for name, weight in trainer.stages[0].state_dict().items()
        }
        torch.distributed.checkpoint.load(renamed, checkpoint_id=folder)

    instead(LOAD, load)


def sharding_keeps_whole_copies(phase: Phase) -> None:
    def build(original: Any, *arguments: Any, **options: Any) -> None:
        whole = torch.distributed.fsdp.ShardingStrategy.NO_SHARD
        original(*arguments, **options | {"sharding_strategy": whole})

    instead("torch.distributed.fsdp:FullyShardedDataParallel.__init__", build)


def _not_in_the_checkpoint(is_left_out: Callable[[Any], bool]) -> None:
    def collect(original: Any, trainer: Any) -> dict[str, Any]:
        rows = trainer.recipe.parameters
        return {n: t for n, t in original(trainer).items() if not is_left_out(rows[n])}

    instead(f"{OURS}.checkpoint:collect_model", collect)
    skip(f"{OURS}.checkpoint:load_model")  # the load has filled the rest in place


def balancing_bias_lost(phase: Phase) -> None:
    _not_in_the_checkpoint(lambda row: row.is_buffer)


def frozen_weights_not_saved(phase: Phase) -> None:
    _not_in_the_checkpoint(lambda row: not row.trains)


def experts_saved_under_local_numbers(phase: Phase) -> None:
    """Every rank calls its own experts 0, 1 and so on, so one rank's stand for all of them."""

    def renumbered(key: str, value: Any) -> Any:
        if ".experts." not in key or not isinstance(value, DTensor):
            return value
        first = value.full_tensor()[: len(local(value))].repeat(phase.layout.ep, 1, 1)
        return distribute_tensor(first, value.device_mesh, value.placements, src_data_rank=None)

    def collect(original: Any, trainer: Any, saving: bool = False) -> dict[str, Any]:
        state: dict[str, Any] = original(trainer, saving)
        for part in ("model", "optimizer") if saving else ():
            state[part] = {key: renumbered(key, value) for key, value in state[part].items()}
        return state

    instead(f"{OURS}.checkpoint:collect", collect)


def expert_gradients_scaled_by_ep(phase: Phase) -> None:
    """Skip the divide factor, so that FSDP2 divides by the size of the experts' own mesh."""
    skip("torch.distributed.fsdp:FSDPModule.set_gradient_divide_factor")


def router_ignores_the_bias(phase: Phase) -> None:
    def forward(original: Any, moe: Any, x: Any) -> Any:
        kept, moe.balance = moe.balance, torch.zeros_like(moe.balance)
        output, moe.balance = original(moe, x), kept
        return output

    instead(f"{OURS}.experts:Moe.forward", forward)


def auxiliary_loss_dropped(phase: Phase) -> None:
    instead(f"{OURS}.experts:Moe._auxiliary_loss", lambda loss, *arguments: 0 * loss(*arguments))


def norm_gradient_not_summed(phase: Phase) -> None:
    def place(original: Any, parallel: Any) -> None:
        for name, weight in parallel.stages[0].named_parameters():
            if "norm" in name:
                weight.grad = DTensor.from_local(local(weight.grad), weight.device_mesh)
        original(parallel)

    instead(f"{OURS}.parallel:Parallel.place_gradients", place)


def average_restarts_from_the_weights(phase: Phase) -> None:
    def restart(trainer: Any, *_: object) -> None:
        for name, average in trainer.average.tensors.items():
            local(average).copy_(local(trainer.average.weights[name]))

    after(LOAD, restart)


def library_optimizer_not_loaded(phase: Phase) -> None:
    skip("transformers.distributed.checkpoint:load_optimizer_distributed")


def float32_kernel_off_by_1e_4(phase: Phase) -> None:
    """Break a kernel in every process, the referee's too. It must not widen its own bound."""

    def silu(kernel: Any, x: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        return kernel(x, *arguments, **options) * (1.0001 if x.dtype is torch.float32 else 1)

    instead("torch.nn.functional:silu", silu)


def library_ignores_rope_scaling(phase: Phase) -> None:
    def unscaled(build: Any, rotary: Any, config: Any, *arguments: Any) -> None:
        config.rope_parameters["rope_type"] = "default"
        build(rotary, config, *arguments)

    if phase.trains:
        instead("transformers.models.llama.modeling_llama:LlamaRotaryEmbedding.__init__", unscaled)


def library_leaves_a_tensor_unloaded(phase: Phase) -> None:
    def reset(trainer: Any, _folder: object) -> None:
        local(trainer.model.model.norm.weight).fill_(1)

    after(f"{LIBRARY}.open", reset)


def library_plan_not_applied(phase: Phase) -> None:
    def replicated(config: Any, *, tp_size: int, fsdp_size: int) -> Any:
        return config(tp_size=tp_size, dp_replicate_size=fsdp_size)

    instead(f"{LIBRARY.partition(':')[0]}:DistributedConfig", replicated)
