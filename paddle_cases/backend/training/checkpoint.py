"""Saving and loading: a pipeline's own layer files (`fleet`), or the flex checkpoint (`flex`)."""

import importlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist

from sameloss.common.checkpoint.formats import paddle_state
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import require
from sameloss.common.spec.phase import Save
from sameloss.common.spec.recipe import AVERAGE
from sameloss.common.state.regions import Region
from sameloss.common.state.slots import ACCUMULATORS, MASTER, POWERS
from sameloss.paddle_cases.backend import BACKEND, device
from sameloss.paddle_cases.backend.live.shards import LocalShard
from sameloss.paddle_cases.backend.training import model, rank_state, tracker, workarounds
from sameloss.paddle_cases.backend.training.freezing import Change
from sameloss.paddle_cases.backend.training.steps import Training
from sameloss.suite.backend.trainer import Saving


def save(trainer: Training, folder: Path, request: Save) -> Saving:
    own = {"scheduler": trainer.scheduler.state_dict()}
    if trainer.scaler:
        own["scaler"] = trainer.scaler.state_dict()
    if trainer.uses_tracker:
        own["tracker"] = [tracker.state(trainer.context)]
    trainer.allocate_state()  # `convert` needs it, even before the first step
    flex = BACKEND.saves_flex(trainer.context.layout, request) or (
        trainer.parallel.kind.v_shaped and workarounds.avoids_layer_files()
    )
    if flex:
        save_flex(trainer, folder, request.background)
    else:
        save_fleet(trainer, folder)
    rank_state.save(folder, trainer.context, **own)
    kind = "flex" if flex else "fleet"
    return Saving(kind, wait_for_writer) if request.background else Saving(kind)


def load(trainer: Training, folder: Path, manifest: Manifest, weights_only: bool) -> None:
    layout, saved, recipe = trainer.context.layout, manifest.recipe, trainer.recipe
    change = Change.between(saved, recipe)
    if manifest.kind == "fleet":
        require(
            manifest.layout == layout,
            f"only {manifest.layout} can load this: save it as reshardable",
        )
        require(
            not change.recast,
            "layer files cannot freeze or thaw in mixed precision: save them as reshardable",
        )
        load_fleet(trainer, folder, weights_only, change)
    else:
        load_flex(trainer, folder, weights_only, change)
    if weights_only:
        return
    for name in change.thawed & trainer.local_shards.parameters.keys():
        trainer.local_shards.clear_state(trainer.inner, name)
    if saved.optimizer.betas != recipe.optimizer.betas:
        trainer.allocate_state()
        trainer.local_shards.change_betas(trainer.inner, saved.optimizer.betas)
    own = rank_state.load(folder, trainer.context, manifest)
    if saved.schedule == recipe.schedule:
        load_scheduler(trainer, own["scheduler"])
    if trainer.scaler and own["scaler"]:
        load_scaler(trainer, own["scaler"])
    if "rng" in own:
        load_random_state(trainer, own["rng"])
    if trainer.uses_tracker and "tracker" in own:
        tracker.set_state(trainer.context, own["tracker"][0])


def load_scheduler(trainer: Training, saved: dict[str, Any]) -> None:
    trainer.scheduler.set_state_dict(saved)


def load_scaler(trainer: Training, saved: dict[str, Any]) -> None:
    trainer.scaler.load_state_dict(saved)


def load_random_state(trainer: Training, saved: list[Any]) -> None:
    device.set_generator_state(trainer.context, saved[0])


def save_fleet(trainer: Training, folder: Path) -> None:
    """Save layer files, and an index that maps Paddle's auto-numbered names to canonical keys."""
    trainer.parallel.layers.save_state_dict(str(folder))
    stem = f"rank-{trainer.context.rank}"
    optimizer_state = trainer.optimizer.state_dict()
    optimizer_state.pop("LR_Scheduler")  # saved once, for both formats
    paddle.save(optimizer_state, str(folder / f"{stem}.pdopt"))
    averages = {AVERAGE + name: each for name, each in trainer.average.held.items()}
    if averages:
        tensors = {key: each.tensor for key, each in averages.items()}
        paddle.save(tensors, str(folder / f"{stem}.average.pdparams"))
    held = averages | {
        name: trainer.local_shards.buffer(name) for name in trainer.local_shards.buffers
    }
    for name in trainer.local_shards.parameters:
        for accumulator, each in trainer.local_shards.of(trainer.inner, name).items():
            held[paddle_state.flex_key(name, accumulator)] = each
    index = {each.tensor.name: {"key": key, **asdict(each.region)} for key, each in held.items()}
    layers, tp_rank = trainer.parallel.layers, trainer.context.tp_rank
    edges = layers.segment_parts
    own = range(trainer.context.pp_rank, len(edges) - 1, trainer.context.layout.pp)
    patterns = (
        f"layer_{n:02}-*tensor_{tp_rank:02}-*" for p in own for n in range(*edges[p : p + 2])
    )
    files = [f"{stem}.pdopt", *(path.name for each in patterns for path in folder.glob(each))]
    files += [f"{stem}.average.pdparams"] if averages else []
    if trainer.context.dp_rank == 0:  # the others hold copies
        (folder / f"{stem}.index.json").write_text(json.dumps({"files": files, "tensors": index}))


def load_fleet(trainer: Training, folder: Path, weights_only: bool, change: Change) -> None:
    trainer.parallel.layers.set_state_dir(str(folder))
    if weights_only:
        return
    stem = folder / f"rank-{trainer.context.rank}"
    saved = paddle.load(f"{stem}.pdopt")
    for name in change.thawed & trainer.local_shards.parameters.keys():
        trainer.allocate_state()  # Paddle wants to be given state for every parameter
        fresh = trainer.local_shards.accumulators(trainer.inner, name).values()
        saved |= {each.tensor.name: each.tensor for each in fresh}
    load_optimizer(trainer, saved | {"LR_Scheduler": trainer.scheduler.state_dict()})
    if trainer.average.held:
        averages = paddle.load(f"{stem}.average.pdparams")
        for name, each in trainer.average.held.items():
            each.tensor.set_value(averages[AVERAGE + name])


def load_optimizer(trainer: Training, saved: dict[str, Any]) -> None:
    trainer.optimizer.set_state_dict(saved)


def save_flex(trainer: Training, folder: Path, background: bool) -> None:
    is_stage3 = trainer.context.layout.sharding == "stage3"
    if is_stage3:  # its layers hold no data between steps, so gather the parameters first
        has_frozen = any(not each.trainable for each in trainer.local_shards.parameters.values())
        options = {"with_freeze_param": True} if has_frozen else {}
        trainer.model.get_all_parameters(convert2cpu=True, **options)
    state = flex_state(trainer)
    if background:
        workarounds.copy_what_is_on_the_host(state.values())
    dist.save_state_dict(state, str(folder), async_save=background)
    if is_stage3:
        trainer.model.align_param_to_buffer_and_clear_slice_param()


def wait_for_writer() -> None:
    saver = importlib.import_module("paddle.distributed.flex_checkpoint.dcp.save_state_dict")
    writers = list(saver.async_save_queue)
    saver.clear_async_save_task_queue()
    workarounds.require_written(writers)


def load_flex(trainer: Training, folder: Path, weights_only: bool, change: Change) -> None:
    def keys(names: Iterable[str], *parts: str | None) -> set[str]:
        return {paddle_state.flex_key(name, part) for name in names for part in parts}

    if trainer.recipe.has_optimizer_state and not weights_only and not trainer.has_state:
        workarounds.make_state_to_load_into(trainer.allocate_state)
    accumulators = (*ACCUMULATORS.values(), *POWERS)
    unsaved = keys(change.thawed, MASTER, *accumulators) | change.recast
    if is_stage3 := trainer.context.layout.sharding == "stage3":
        trainer.model.init_slice_param()
    state = flex_state(trainer)
    wanted = keys(trainer.recipe.parameters, None, MASTER) if weights_only else state
    with workarounds.joining_flat_shards(folder):
        dist.load_state_dict(
            {key: state[key] for key in state if key in wanted and key not in unsaved}, str(folder)
        )
        if change.recast:
            _load_recast(trainer, folder, state, change)
    if is_stage3:
        trainer.model.align_param_to_buffer_and_clear_slice_param()


def _load_recast(trainer: Training, folder: Path, state: dict[str, Any], change: Change) -> None:
    """Flex cannot reshard and cast at once, so these parameters are loaded in fp32 first."""
    wide = {}
    for name in sorted(change.recast & state.keys()):
        key = paddle_state.flex_key(name, None if name in change.thawed else MASTER)
        place = (state[name].local_shape, state[name].global_shape, state[name].global_offset)
        wide[name] = dist.ShardedWeight(key, paddle.zeros(place[0], "float32"), *place)
    dist.load_state_dict({weight.key: weight for weight in wide.values()}, str(folder))
    for name, weight in wide.items():
        values = weight.local_tensor.numpy().ravel()
        LocalShard(Region.all_of(weight.local_shape), state[name].local_tensor).write(values)
        held = trainer.local_shards.accumulators(trainer.inner, name)
        if master := held.get(MASTER):
            master.write(values[slice(*master.region.flat)] if master.region.flat else values)


def flex_state(trainer: Training) -> dict[str, Any]:
    """Build the flex state dict: Paddle's sharded tensors, under names that no layout changes."""
    weights: dict[str, Any] = {}
    for prefix, layer in model.canonical_layers(trainer.parallel.layers):
        weights |= layer.sharded_state_dict(prefix)
    recipe, inner, state = trainer.recipe, trainer.inner, dict(weights)
    for name, average in trainer.average.held.items():
        state |= workarounds.describe_like(AVERAGE + name, average, weights[name])
    if not recipe.has_optimizer_state and recipe.precision == "fp32":
        return state
    if not workarounds.needs_our_description(inner):
        described = trainer.optimizer.sharded_state_dict(weights)
        return state | workarounds.without_empty_slices(described)
    for name in trainer.local_shards.parameters:
        held = trainer.local_shards.accumulators(inner, name)
        state |= workarounds.describe_state(name, held, weights[name])
    return state
