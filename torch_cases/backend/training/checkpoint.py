"""Saving and loading through the distributed checkpoint (DCP)."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dsd

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.recording.state import SCHEDULER_STEP
from sameloss.common.spec.phase import Save
from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.trainer import Saving
from sameloss.torch_cases.backend import device
from sameloss.torch_cases.backend.live.optimizers import unwrap
from sameloss.torch_cases.backend.training import optimizer, workarounds, zero
from sameloss.torch_cases.backend.training.steps import Training

# Unflattened, the optimizer's groups are keyed by position and collide across stages.
OPTIONS = dsd.StateDictOptions(flatten_optimizer_state_dict=True)


def save(trainer: Training, folder: Path, request: Save) -> Saving:
    make_state(trainer)
    state = collect(trainer, saving=True)
    if not request.background:
        dcp.save(state, checkpoint_id=folder)
        return Saving("dcp")
    # Use a separate group: the background thread's collectives run at the same time as training's.
    group = dist.new_group(backend="gloo")
    return Saving("dcp", dcp.async_save(state, checkpoint_id=folder, process_group=group).result)


def make_state(trainer: Training) -> None:
    inner = filter(None, map(unwrap, trainer.optimizers))
    if trainer.recipe.has_optimizer_state and not all(each.state for each in inner):
        workarounds.make_state_before_reading(trainer.allocate_state)


def load(trainer: Training, folder: Path, manifest: Manifest, weights_only: bool) -> None:
    saved, recipe = manifest.recipe, trainer.recipe
    regrouped = saved.parameters != recipe.parameters  # some were frozen or thawed
    if regrouped and not weights_only:
        make_state(trainer)
    state: dict[str, Any] = {"model": collect_model(trainer)} if weights_only else collect(trainer)
    if not manifest.has_generators_for(trainer.context.layout, trainer.context.device.kind):
        state.pop("rng", None)
    if saved.schedule != recipe.schedule or regrouped:
        state.pop("scheduler", None)
    if not manifest.scaler:
        state.pop("scaler", None)
    unsaved = _take_unsaved(state.get("optimizer", {}), saved, regrouped)
    dcp.load(state, checkpoint_id=folder, planner=workarounds.planner_for(state["model"]))
    load_model(trainer, state["model"])
    if weights_only:
        return
    settings = [dict(group) for group in trainer.param_groups()]
    load_optimizer(trainer, state.get("optimizer", {}) | unsaved)
    if saved.optimizer != replace(recipe.optimizer, implementation="default"):
        for group, own in zip(trainer.param_groups(), settings, strict=True):
            group.update(own, lr=group["lr"])
    if regrouped:
        trainer.restore({SCHEDULER_STEP: np.array(manifest.schedule["step"])})
    if "scheduler" in state:
        load_scheduler(trainer, workarounds.unwrapped(state["scheduler"]))
    if "scaler" in state:
        load_scaler(trainer, state["scaler"])
    if "rng" in state:
        device.set_random_state(trainer.context, state["rng"][str(trainer.context.rank)])


def _take_unsaved(state: dict[str, Any], saved: Recipe, regrouped: bool) -> dict[str, Any]:
    """Take out what this run decides: its implementation, and if some parameters were frozen or
    thawed, the groups and the state of the thawed ones."""
    known = tuple(f"state.{name}." for name, row in saved.parameters.items() if row.trains)
    return {
        key: state.pop(key)
        for key in list(state)
        if key.endswith((".foreach", ".fused")) or (regrouped and not key.startswith(known))
    }


def collect(trainer: Training, saving: bool = False) -> dict[str, Any]:
    """The state to save or to fill. Layers keep their global numbers, so stages do not clash."""
    optimizers: dict[str, Any] = {}
    for stage, own in trainer.by_stage.items():
        if workarounds.goes_through_a_plain_optimizer(own[0]):
            own = (
                zero.gathered(stage, own, trainer.recipe)
                if saving
                else zero.plain(stage, trainer.recipe)
            )
        optimizers |= dsd.get_optimizer_state_dict(stage, own, options=OPTIONS) if own else {}
    return {
        "model": collect_model(trainer),
        "average": trainer.average.tensors,
        "optimizer": optimizers,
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
    for stage, own in trainer.by_stage.items():
        # An optimizer keeps the tensors that it is given, and two stages here may share a name.
        state = copy.deepcopy(saved) if len(trainer.stages) > 1 else saved
        if workarounds.goes_through_a_plain_optimizer(own[0]):
            plain = zero.plain(stage, trainer.recipe)
            dsd.set_optimizer_state_dict(stage, plain, state, options=OPTIONS)
            zero.scatter(plain, own)
        else:
            dsd.set_optimizer_state_dict(stage, own, state, options=OPTIONS)


def load_scheduler(trainer: Training, saved: dict[str, Any]) -> None:
    for scheduler in trainer.schedulers:
        optimizer.load_scheduler(scheduler, saved)


def load_scaler(trainer: Training, saved: dict[str, Any]) -> None:
    trainer.scaler.load_state_dict(saved)
