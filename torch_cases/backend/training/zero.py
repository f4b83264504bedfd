"""Moves a ZeroRedundancyOptimizer's state to and from plain optimizers, which DCP can name."""

from typing import Any

from torch import nn, optim

from sameloss.common.spec.recipe import Recipe
from sameloss.torch_cases.backend.training.optimizer import allocate_state, build_optimizers


def plain(stage: nn.Module, recipe: Recipe) -> list[optim.Optimizer]:
    optimizers = build_optimizers(stage, recipe)
    for each in optimizers:
        allocate_state(stage, each, recipe)
        for group in each.param_groups:
            group["initial_lr"] = group["lr"]  # a scheduler adds this, and a load must find it
    return optimizers


def gathered(stage: nn.Module, sharded: list[Any], recipe: Recipe) -> list[optim.Optimizer]:
    """Plain optimizers with all of the state, on the first replica. The others get none."""
    for each in sharded:
        each.consolidate_state_dict(to=0)
    if sharded[0].rank:
        return []
    optimizers = plain(stage, recipe)
    for target, source in zip(optimizers, sharded, strict=True):
        target.load_state_dict(source.state_dict())
    return optimizers


def scatter(whole: list[optim.Optimizer], sharded: list[Any]) -> None:
    for source, target in zip(whole, sharded, strict=True):
        target.load_state_dict(source.state_dict())
