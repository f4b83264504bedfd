"""Compares two checkpoints as models: under the models' own names, whatever keys hold them."""

from dataclasses import replace
from typing import Any

from sameloss.common.checkpoint.conversion import origin
from sameloss.common.checkpoint.conversion.containers import has_key
from sameloss.common.checkpoint.conversion.extracting import Extracted, extract
from sameloss.common.checkpoint.conversion.remapping import remapped
from sameloss.common.checkpoint.conversion.saved_model import COUNTS, SavedModel
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.formats.views import Advance
from sameloss.common.checkpoint.inspection import difference, gaps
from sameloss.common.checkpoint.inspection.difference import Difference
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.mapping.rules import Rules
from sameloss.common.checkpoint.mapping.storage import TABLE, Storage
from sameloss.common.errors import CheckpointError, UsageError
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.state.keys import Kind
from sameloss.common.wording import abridged


def are_models(old: Checkpoint, new: Checkpoint) -> bool:
    """A portable model has names of its own, so it is compared with the other's model."""
    return _terms(old) != _terms(new)


def _terms(checkpoint: Checkpoint) -> object:
    """Two portable models that leave the same things open can be compared as they are stored."""
    if not (about := checkpoint.about):
        return None
    return about.as_saved, about.framework if about.as_saved else "", about.numbering


def compare_models(
    old: Checkpoint, new: Checkpoint, rules: Rules, rtol: float, advance: Advance
) -> Difference:
    sides, notes = _extracted([old, new], rules.storage), []
    for checkpoint, found in zip((old, new), sides, strict=True):
        if left := [*found.left_out(checkpoint), *checkpoint.others]:
            notes.append(f"Not compared in {checkpoint.path}: {abridged(left, 8)}.")
    unknown = [f"An optimizer's state is not compared: {s.obstacle}" for s in sides if s.obstacle]
    models = _remapped([each.model for each in sides], rules)
    unknown += _drop_what_does_not_pair(models, bool(unknown))
    if unsure := _orient_alike(models, rtol):
        unknown.append(
            f"Neither side shows which way to read {abridged(unsure, 2)}, so either way is taken. "
            f"Say it in a mapping's table {TABLE}.transposed"
        )
    _tie_alike(models)
    plain = _as_checkpoint(old, models[0]), _as_checkpoint(new, models[1])
    result = difference.compare(*plain, rtol, advance)
    result.notes += notes
    result.unknown += unknown
    ours, theirs = (each.weights.keys() for each in models)
    if ours - theirs and theirs - ours:
        result.notes.append(
            "If one side renames, fuses or stacks its weights, give --mapping FILE."
        )
    if not unsure and not any(state.kind_of(c.name) is Kind.PARAMETERS for c in result.changes):
        result.same_weights = len(ours)
    return result


def _extracted(checkpoints: list[Checkpoint], storage: Storage) -> list[Extracted]:
    """Give each thing that the mapping says of the files to the side that needs it."""
    keys = {"model": storage.model, "optimizer": storage.optimizer}
    given: list[dict[str, Any]] = [{}, {}]
    for field, key in keys.items():
        for side in _sides_in_need([has_key(each.contents, key or "") for each in checkpoints]):
            given[side][field] = key
    bare = [_extract(each, Storage(**own)) for each, own in zip(checkpoints, given, strict=True)]
    if not (storage.owners or storage.transposed):
        return bare
    for side in _sides_in_need([bool(each.model.numbering) for each in bare]):
        given[side]["owners"] = storage.owners
    models = [each.model for each in bare]
    doubts = [(bool(m.as_saved), m.framework != origin.TORCH) for m in models]
    sides = _sides_in_need([each == max(doubts) for each in doubts])
    for side in sides if max(doubts)[1] else sides[-1:]:  # of two of Torch's, one lies otherwise
        given[side]["transposed"] = storage.transposed
    return [_extract(each, Storage(**own)) for each, own in zip(checkpoints, given, strict=True)]


def _sides_in_need(needs: list[bool]) -> list[int]:
    """Both, if neither is: then what does not fit is reported."""
    return [side for side, is_needed in enumerate(needs) if is_needed or not any(needs)]


def _extract(checkpoint: Checkpoint, storage: Storage) -> Extracted:
    difference.require_readable(checkpoint)
    try:
        return extract(checkpoint, storage)
    except UsageError as error:
        raise CheckpointError(f"cannot compare the model in {checkpoint.path}: {error}") from None


def _remapped(models: list[SavedModel], rules: Rules) -> list[SavedModel]:
    """Apply the rules to the new model or, if they do not fit that, to the old one."""
    errors = []
    for side in (1, 0):
        try:
            found = {side: remapped(models[side], rules)[0]}
        except UsageError as error:
            errors.append(str(error))
            continue
        found[1 - side] = remapped(models[1 - side], rules.without_renaming())[0]
        return [found[0], found[1]]
    reasons = " For the old one: ".join(f"{each}." for each in dict.fromkeys(errors))
    raise CheckpointError(f"the mapping does not fit either model: {reasons[:-1]}")


def _orient_alike(models: list[SavedModel], rtol: float) -> list[str]:
    """Turn the matrices whose files do not say how they lie, as the other side has them.

    Return the square ones for which only their values speak."""
    unsure = []
    for model, other in (models, models[::-1]):
        for name in filter(model.as_saved.__contains__, model.untied):
            theirs = other.first_name(name)
            is_alike = theirs in other.as_saved and model.framework == other.framework
            if name not in other.weights or is_alike:
                continue
            one, two = model.weights[name], other.weights[name]
            if model.framework == origin.TORCH:
                is_turned = other.framework == origin.TORCH and theirs in other.in_out
            elif one.shape == two.shape == one.shape[::-1]:
                is_turned = gaps.is_transposed(one, two, rtol)
                unsure.append(name)
            else:
                is_turned = one.shape == two.shape[::-1]
            if is_turned:
                model.turn(name)
        model.retie()
    return list(dict.fromkeys(unsure))


def _drop_what_does_not_pair(models: list[SavedModel], has_obstacle: bool) -> list[str]:
    """Remove the optimizers' state that the two do not have in the same terms, and say why."""
    reasons = []
    if all(each.optimizer for each in models) and len({not e.numbering for e in models}) > 1:
        reasons.append(
            "The optimizers' state is not compared: one has only numbers. List its parameters in "
            f"a mapping, as {TABLE}.owners"
        )
    for model in models if reasons or has_obstacle else ():
        model.drop_optimizer()
    counts = [{s for own in m.slots.values() for s in own if s in COUNTS} for m in models]
    if all(counts) and (STEP in counts[0]) != (STEP in counts[1]):
        reasons.append("The counts of steps are not compared: one side has only powers of betas")
        for own in (own for model in models for own in model.slots.values()):
            for slot in COUNTS:
                own.pop(slot, None)
    return reasons


def _tie_alike(models: list[SavedModel]) -> None:
    """A tied tensor is compared under each name that the other side has for it."""
    shared = models[0].weights.keys() & models[1].weights.keys()
    for model in models:
        paired = set(map(model.first_name, shared))
        kept = [n for n in model.weights if n in shared or not (n in model.tied or n in paired)]
        states = {name: model.slots.get(model.first_name(name)) for name in kept}
        if not model.numbering:
            model.slots = {name: slots for name, slots in states.items() if slots}
        model.weights = {name: model.weights[name] for name in kept}
    for model, other in (models, models[::-1]):  # the other side has the state under one of them
        having = {model.first_name(name) for name in model.slots if name in other.slots}
        model.slots = {
            name: slots
            for name, slots in model.slots.items()
            if name in other.slots or not (name in model.tied or name in having)
        }
    for model in models:
        model.tied = {}


def _as_checkpoint(checkpoint: Checkpoint, model: SavedModel) -> Checkpoint:
    tensors, own = model.weights_by_key() | model.slots_by_key(), checkpoint.contents
    contents = Contents(tensors, files=own.files, records=own.records, notes=own.notes)
    return replace(checkpoint, contents=contents, manifest=None, others={}, foreign={})
