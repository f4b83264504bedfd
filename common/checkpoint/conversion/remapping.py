"""Applies a mapping's rules to a saved model: to its weights, and to their state alike."""

from dataclasses import replace

from sameloss.common.checkpoint.conversion import origin
from sameloss.common.checkpoint.conversion.saved_model import COUNTS, SavedModel, Slots
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.mapping.arranging import Arrangement
from sameloss.common.checkpoint.mapping.rules import Match, Rules
from sameloss.common.checkpoint.mapping.storage import TABLE
from sameloss.common.errors import UsageError, require
from sameloss.common.wording import abridged


def remapped(model: SavedModel, rules: Rules) -> tuple[SavedModel, list[str]]:
    """Also return the weights that the rules drop. Raises UsageError if they do not fit."""
    matches, problems = rules.apply({name: each.shape for name, each in model.weights.items()})
    require(not problems, abridged(problems, 3, ", and"))
    new = SavedModel(model.framework, {}, optimizer=model.optimizer)
    sources: dict[object, str] = {}  # the first new name of each tensor
    for match in matches:
        own = [model.first_name(name) for name in match.own]
        for index, (name, weight, slots) in enumerate(_arranged(model, match, own)):
            require(name not in new.weights, f"several tensors are mapped to {name}")
            if rules.leaves_out(name):
                continue
            new.weights[name] = weight
            source = replace(match, own=tuple(own), stored=()), index
            if (first := sources.setdefault(source, name)) != name:
                new.tied[name] = first
                continue
            if slots:
                new.slots[name] = slots
            if match.only_renames and own[0] in model.as_saved:
                new.as_saved.add(name)
            is_marked = match.keeps_the_layer or model.numbering  # whose state is not turned yet
            if own[0] in model.in_out and is_marked:
                new.in_out.add(name)
            if model.trained.issuperset(own):
                new.trained.add(name)
    if numbering := model.numbering:
        renamed = {m.own[0]: m.stored[0] for m in matches if m.stored[0] in new.weights}
        order = [renamed[name] for name in numbering.order if name in renamed]
        new.slots, new.numbering = model.slots, replace(numbering, order=order)
    kept = {n for m in matches if any(each in new.weights for each in m.stored) for n in m.own}
    return new, [name for name in model.weights if name not in kept]


def _arranged(
    model: SavedModel, match: Match, own: list[str]
) -> list[tuple[str, StoredTensor, Slots]]:
    weights, states = [model.weights[n] for n in own], [model.slots.get(n, {}) for n in own]
    if match.only_renames:
        return [(match.stored[0], weights[0], states[0])]
    label = " + ".join(match.own[:3])
    if model.framework != origin.TORCH:
        require_oriented(model, own)
    require(
        not model.numbering,
        f"the optimizer's state has only numbers, so that of {label} cannot be rearranged. List "
        f"the optimizer's parameters in the mapping, as {TABLE}.owners",
    )
    require(
        len({_progress(each) for each in states}) == 1,
        f"{label} cannot be joined: they were not trained alike",
    )
    arrangement = Arrangement.of(match, [each.shape for each in weights])

    def stored(tensors: list[StoredTensor]) -> list[StoredTensor]:
        require(
            len({t.dtype for t in tensors}) == 1, f"{label} cannot be joined: their types differ"
        )
        return arrangement.to_stored(tensors)

    slots = {
        slot: [first] * len(match.stored) if slot in COUNTS else stored([s[slot] for s in states])
        for slot, first in states[0].items()
    }
    return [
        (name, weight, {slot: tensors[at] for slot, tensors in slots.items()})
        for at, (name, weight) in enumerate(zip(match.stored, stored(weights), strict=True))
    ]


def _progress(slots: Slots) -> frozenset[object]:
    return frozenset((s, t.read().tobytes() if s in COUNTS else None) for s, t in slots.items())


def require_oriented(model: SavedModel, names: list[str]) -> None:
    if unknown := [name for name in names if name in model.as_saved]:
        raise UsageError(
            f"the files do not say which way to read {abridged(unknown, 2)}. Say so in the "
            f'mapping\'s table {TABLE}.transposed: "{unknown[0]}" = true if it lies as [in, out], '
            "as in Paddle's linear layers, and else false"
        )
