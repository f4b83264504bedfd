"""What the suite can do with a library's own model, in either framework."""

import json
from dataclasses import fields, replace
from typing import Any

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call, Load, Phase, Publish, Save, Train
from sameloss.common.spec.recipe import Data, Model, Optimizer, Recipe

SIZES = ("vocabulary", "hidden", "layers", "heads", "length", "experts")  # of a `Model`
SPLIT = "split of the model"  # the fact under which a trainer gives the axes that are at work
CHANGES = "changes"  # the fact that lists, line by line, how a configuration was made tiny


def split(**axes: bool) -> str:
    """Word the axes that are at work, for the fact `SPLIT`."""
    return ", ".join(sorted(axis for axis, is_used in axes.items() if is_used)) or "none"


def split_asked_for(layout: Layout) -> str:
    is_sharded = bool(layout.sharding) or layout.ep > 1
    return split(tp=layout.tp > 1, pp=layout.pp > 1, ep=layout.ep > 1, sharding=is_sharded)


def obstacle(phase: Phase) -> str | None:
    """What the phase asks for that sameloss does only with its own models, if anything."""
    layout, recipe = phase.layout, phase.recipe
    model, data, optimizer = recipe.model, recipe.data, recipe.optimizer
    sizes = {name: getattr(model, name) for name in SIZES}
    axes = Layout(layout.tp, layout.pp, layout.dp, sharding=layout.sharding, ep=layout.ep)
    plain = Recipe(model, data, optimizer, recipe.schedule, recipe.clip, seed=recipe.seed)
    others = [
        *_differing(layout, axes),
        *_differing(model, replace(Model.from_config(json.loads(model.config or "")), **sizes)),
        *_differing(data, Data(data.samples, data.batch, data.micro_batch)),
        *_differing(optimizer, _driven(optimizer)),
        *_differing(recipe, plain),
    ]
    others += [repr(action) for action in phase.actions if not _is_driven(action)]
    if phase.after and phase.after.recipe != recipe:
        others.append("a change of recipe")
    return f"a library's model does not run with {others[0]}" if others else None


def _differing(asked: Any, driven: Any) -> list[str]:
    return [
        f"{type(asked).__name__}.{field.name}={getattr(asked, field.name)!r}"
        for field in fields(asked)
        if getattr(asked, field.name) != getattr(driven, field.name)
    ]


def _driven(optimizer: Optimizer) -> Optimizer:
    kind = "sgd" if optimizer.kind == "sgd" else "adamw"
    plain = Optimizer(kind, optimizer.betas, optimizer.epsilon, weight_decay=optimizer.weight_decay)
    return replace(plain, decay_vectors=optimizer.decay_vectors)


def _is_driven(action: object) -> bool:
    if isinstance(action, Save):
        return not action.background
    if isinstance(action, Load):
        return not action.weights_only
    return isinstance(action, Train | Call | Publish)
