"""Compares two checkpoints as models: under the models' own names, whatever keys hold them."""

from dataclasses import replace

from sameloss.common.checkpoint.conversion import origin
from sameloss.common.checkpoint.conversion.extracting import extract
from sameloss.common.checkpoint.conversion.remapping import remapped
from sameloss.common.checkpoint.conversion.saved_model import COUNTS, SavedModel
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.formats.views import Advance
from sameloss.common.checkpoint.inspection import difference, gaps
from sameloss.common.checkpoint.inspection.difference import Difference
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.mapping.rules import Rules
from sameloss.common.checkpoint.mapping.storage import TABLE
from sameloss.common.errors import CheckpointError, UsageError
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.state.keys import Kind
from sameloss.common.wording import abridged


def are_models(old: Checkpoint, new: Checkpoint) -> bool:
    """A portable model has names of its own, so it is compared with the other's model."""
    terms = [each.about and (each.about.as_saved, each.about.numbering) for each in (old, new)]
    return terms[0] != terms[1]


def compare_models(
    old: Checkpoint, new: Checkpoint, rules: Rules, rtol: float, advance: Advance
) -> Difference:
    sides, notes, unknown = [], [], []
    for checkpoint in (old, new):
        difference.require_readable(checkpoint)
        try:
            if checkpoint.unjoined:
                raise CheckpointError(checkpoint.unjoined[0].rstrip("."))
            found = extract(checkpoint, rules.storage)
        except CheckpointError as error:
            raise CheckpointError(
                f"cannot compare the model in {checkpoint.path}: {error}"
            ) from None
        sides.append(found.model)
        if found.obstacle:
            unknown.append(f"in {checkpoint.path}, {found.obstacle}")
        if left := [*found.left_out(checkpoint), *checkpoint.others]:
            notes.append(f"Not compared in {checkpoint.path}: {abridged(left, 8)}.")
    models = _remapped(sides, rules)
    notes += _orient_alike(models, rtol)
    unknown += _drop_what_does_not_pair(models, bool(unknown))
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
    if not any(state.kind_of(each.name) is Kind.PARAMETERS for each in result.changes):
        result.same_weights = len(models[0].untied)
    return result


def _remapped(models: list[SavedModel], rules: Rules) -> list[SavedModel]:
    """Apply the rules to the new model or, if they do not fit that, to the old one."""
    errors = []
    for side in (1, 0):
        try:
            found = {side: remapped(models[side], rules)}
        except UsageError as error:
            errors.append(str(error))
            continue
        found[1 - side] = remapped(models[1 - side], rules.without_renaming())
        return [found[0], found[1]]
    reasons = " For the old one: ".join(f"{each}." for each in dict.fromkeys(errors))
    raise CheckpointError(f"the mapping does not fit either model: {reasons[:-1]}")


def _orient_alike(models: list[SavedModel], rtol: float) -> list[str]:
    """Turn the matrices whose files do not say how they lie, where the other side shows it."""
    notes = []
    for model, other in (models, models[::-1]):
        turned = []
        for name in filter(model.as_saved.__contains__, model.untied):
            theirs = other.first_name(name)
            if name not in other.weights or (
                theirs in other.as_saved and model.framework == other.framework
            ):
                continue
            one, two = model.weights[name], other.weights[name]
            if model.framework == origin.TORCH:
                is_turned = other.framework == origin.TORCH and theirs in other.in_out
            elif one.shape == two.shape == one.shape[::-1]:
                is_turned = not one.has_same_bits(two) and gaps.is_transposed(one, two, rtol)
            else:
                is_turned = one.shape == two.shape[::-1]
            if is_turned:
                model.turn(name)
                turned.append(name)
        model.retie()
        if turned:
            notes.append(f"Taken to lie as [in, out] on one side: {abridged(turned)}.")
    return notes


def _drop_what_does_not_pair(models: list[SavedModel], has_obstacle: bool) -> list[str]:
    """Remove the optimizers' state that the two do not have in the same terms, and say why."""
    reasons = []
    if all(each.optimizer for each in models) and len({not e.numbering for e in models}) > 1:
        reasons.append(
            "one optimizer's state has only numbers. List its parameters in a mapping, as "
            f"{TABLE}.owners"
        )
    for model in models if reasons or has_obstacle else ():
        model.drop_optimizer()
    counts = [{s for own in m.slots.values() for s in own if s in COUNTS} for m in models]
    if all(counts) and (STEP in counts[0]) != (STEP in counts[1]):
        reasons.append("one optimizer counts its steps, and the other has only powers of its betas")
        for own in (own for model in models for own in model.slots.values()):
            for slot in COUNTS:
                own.pop(slot, None)
    return reasons


def _tie_alike(models: list[SavedModel]) -> None:
    """A tied tensor is compared under each name that the other side has for it."""
    wanted = [
        {name for name in model.weights if name in other.weights}
        for model, other in (models, models[::-1])
    ]
    for model, shared in zip(models, wanted, strict=True):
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
