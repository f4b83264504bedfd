"""Saving and loading through the distributed checkpoint (DCP)."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dsd

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.spec.phase import Save
from sameloss.suite.backend.trainer import Saving
from sameloss.torch_cases.backend import device, workarounds
from sameloss.torch_cases.backend.training import Training

# Unflattened, the optimizer's groups are keyed by position and collide across stages.
OPTIONS = dsd.StateDictOptions(flatten_optimizer_state_dict=True)


def save(trainer: Training, folder: Path, request: Save) -> Saving:
    if trainer.recipe.has_optimizer_state and not all(each.state for each in trainer.optimizers):
        workarounds.make_state_before_reading(trainer.allocate_state)
    state = collect(trainer)
    if not request.background:
        dcp.save(state, checkpoint_id=folder)
        return Saving("dcp")
    # Use a separate group: the background thread's collectives run at the same time as training's.
    group = dist.new_group(backend="gloo")
    return Saving("dcp", dcp.async_save(state, checkpoint_id=folder, process_group=group).result)


def load(trainer: Training, folder: Path, manifest: Manifest, weights_only: bool) -> None:
    state: dict[str, Any] = {"model": collect_model(trainer)} if weights_only else collect(trainer)
    saved, recipe = manifest.recipe, trainer.recipe
    if str(manifest.layout) != str(trainer.context.layout):
        state.pop("rng", None)  # a generator's state is valid only for the rank that saved it
    if saved.schedule != recipe.schedule:
        state.pop("scheduler", None)
    if not manifest.scaler:
        state.pop("scaler", None)
    dcp.load(state, checkpoint_id=folder)
    load_model(trainer, state["model"])
    if weights_only:
        return
    settings = [dict(group) for group in trainer.param_groups()]
    load_optimizer(trainer, state.get("optimizer", {}))
    if saved.optimizer != replace(recipe.optimizer, implementation="default"):
        for group, own in zip(trainer.param_groups(), settings, strict=True):
            group.update(own, lr=group["lr"])
    if "scheduler" in state:
        load_scheduler(trainer, workarounds.unwrapped(state["scheduler"]))
    if "scaler" in state:
        load_scaler(trainer, state["scaler"])
    if "rng" in state:
        device.set_random_state(trainer.context, state["rng"][str(trainer.context.rank)])


def collect(trainer: Training) -> dict[str, Any]:
    """Collect the state to save. Layers keep their global numbers, so stages do not clash."""
    optimizer_state: dict[str, Any] = {}
    for stage, optimizer in zip(trainer.stages, trainer.optimizers, strict=True):
        optimizer_state |= dsd.get_optimizer_state_dict(stage, optimizer, options=OPTIONS)
    return {
        "model": collect_model(trainer),
        "optimizer": optimizer_state,
        "scheduler": workarounds.keep_whole(trainer.schedulers[0].state_dict()),
        "scaler": trainer.scaler.state_dict(),
        "rng": {str(trainer.context.rank): device.random_state(trainer.context)},
    }


def collect_model(trainer: Training) -> dict[str, Any]:
    return {k: v for stage in trainer.stages for k, v in dsd.get_model_state_dict(stage).items()}


def load_model(trainer: Training, saved: dict[str, Any]) -> None:
    for stage in trainer.stages:
        own = {name: saved[name] for name in dsd.get_model_state_dict(stage)}
        dsd.set_model_state_dict(stage, own)


def load_optimizer(trainer: Training, saved: dict[str, Any]) -> None:
    for stage, optimizer in zip(trainer.stages, trainer.optimizers, strict=True):
        # An optimizer keeps the tensors that it is given, and two stages here may share a name.
        own = copy.deepcopy(saved) if len(trainer.stages) > 1 else saved
        dsd.set_optimizer_state_dict(stage, optimizer, own, options=OPTIONS)


def load_scheduler(trainer: Training, saved: dict[str, Any]) -> None:
    for scheduler in trainer.schedulers:
        scheduler.load_state_dict(copy.deepcopy(saved))


def load_scaler(trainer: Training, saved: dict[str, Any]) -> None:
    trainer.scaler.load_state_dict(saved)
