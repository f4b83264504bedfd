"""Lets the loading model settle what `convert` could not tell from a checkpoint's files."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.conversion import origin
from sameloss.common.checkpoint.conversion.saved_model import COUNTS, SavedModel
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import scalar
from sameloss.common.checkpoint.mapping.storage import TABLE
from sameloss.common.checkpoint.portable_model import ADAMS, ANY_ADAM
from sameloss.common.optimizers.rule import STEP
from sameloss.common.state.slots import NO_COUNT, POWERS, steps_of
from sameloss.common.wording import abridged
from sameloss.suite.live.protocol import LayerKind
from sameloss.suite.portable.links import Link, LinkedModel
from sameloss.suite.portable.numbering import give_owners
from sameloss.suite.portable.outline import WholeTensor


@dataclass
class Use:
    """What the loading model makes of a stored tensor."""

    shape: Shape
    part: WholeTensor  # the first that has some of it
    kind: LayerKind | None


def resolve(saved: SavedModel, linked: LinkedModel) -> list[str]:
    """Change `saved` into what `save_portable` would have written, and return the problems."""
    problems, uses = [], dict(_uses(saved, linked))
    if saved.optimizer == ANY_ADAM and linked.optimizer in ADAMS:
        saved.optimizer = linked.optimizer
    takes_state = saved.optimizer and saved.optimizer == linked.optimizer
    if takes_state and saved.numbering and not give_owners(saved, saved.numbering, linked):
        problems.append(
            "the optimizer's state has only numbers, and this optimizer does not show whose they "
            f"are. The saved groups have {abridged(saved.numbering.groups, 8)} parameters. In "
            "the same framework, build it as the saved one was. Or convert again, with "
            f"{TABLE}.owners in a mapping"
        )
    _share_with_copies(saved, linked)
    if unknown := _orient(saved, uses, linked.reader.framework):
        problems.append(
            f"neither the files nor this model show which way to read {abridged(unknown, 3)}. "
            f"Convert again, and say in a mapping's {TABLE}.transposed what lies as [in, out]"
        )
    _reshape(saved, uses)
    saved.retie()
    return problems + (list(_count_steps(saved, uses)) if takes_state else [])


def _uses(saved: SavedModel, linked: LinkedModel) -> Iterator[tuple[str, Use]]:
    kinds: dict[str, set[LayerKind | None]] = defaultdict(set)
    for tensor in linked.tensors.values():
        kinds[tensor.first_name].add(tensor.kind)
    for link in linked.links:
        own = {kind for part in link.parts for kind in kinds[part.first_name]}
        kind = _kind_of(link, own)
        for names, shape in zip(link.names, link.shapes, strict=True):
            for name in filter(saved.weights.__contains__, names):
                yield saved.first_name(name), Use(shape, link.parts[0], kind)


def _kind_of(link: Link, kinds: set[LayerKind | None]) -> LayerKind | None:
    """A rule that transposes says that the saved layer was of another kind."""
    if link.arrangement.match.transposed:
        return None
    if LayerKind.EMBEDDING in kinds:  # the layer that is tied to one uses its table as it is
        return LayerKind.EMBEDDING
    return kinds.pop() if len(kinds) == 1 else None


def _share_with_copies(saved: SavedModel, linked: LinkedModel) -> None:
    """Some formats have a tied weight under each of its names, and its state under only one."""
    for names in (names for link in linked.links for names in link.names):
        stored = {saved.first_name(name) for name in names if name in saved.weights}
        if len(owners := stored & saved.trained) == 1:
            state = saved.slots.get(owners.pop(), {})
            saved.slots |= {name: dict(state) for name in stored if state}
            saved.trained |= stored


def _orient(saved: SavedModel, uses: dict[str, Use], framework: str) -> list[str]:
    """Make the matrices [out, in]. Return those of which that cannot be told."""
    names = [name for name in saved.untied if name in saved.as_saved and name in uses]
    by_kind = {name: _is_in_out(saved, name, uses[name], framework) for name in names}
    # Where layers of both kinds are usual, the shapes of those that are not square must agree.
    undecided = [n for n in names if by_kind[n] is None and uses[n].kind is LayerKind.LINEAR]
    shapes = ((saved.weights[name].shape, uses[name].shape) for name in undecided)
    votes = {ours != theirs for ours, theirs in shapes if ours != ours[::-1]}
    by_kind |= dict.fromkeys(undecided, votes.pop() if len(votes) == 1 else None)
    for name in filter(by_kind.get, names):
        saved.turn(name)
    return [
        name
        for name in names
        if by_kind[name] is None
        or uses[name].shape[::-1] == saved.weights[name].shape != uses[name].shape
    ]


def _is_in_out(saved: SavedModel, name: str, use: Use, framework: str) -> bool | None:
    if use.kind is LayerKind.LINEAR:
        may_be_conv1d = origin.CONV1D.search(name) or (
            use.part.transposed and framework == saved.framework
        )
        known = {origin.PADDLE: True, origin.TORCH: None if may_be_conv1d else False}
        return known.get(saved.framework)
    if use.kind or saved.framework in (origin.TORCH, framework):
        return False
    # A bare parameter here may have been a linear layer's weight there.
    return False if use.shape != use.shape[::-1] else None


def _reshape(saved: SavedModel, uses: dict[str, Use]) -> None:
    for name, use in uses.items() if saved.framework == origin.PADDLE else ():
        weight, slots = saved.weights[name], saved.slots.get(name, {})
        has_other_axes = len(weight.shape) != len(use.shape) and weight.size == math.prod(use.shape)
        if use.kind is LayerKind.RESHAPED and has_other_axes:
            saved.weights[name] = slicing.reshaped(weight, use.shape)
            slots |= {
                s: slicing.reshaped(t, use.shape) for s, t in slots.items() if s not in COUNTS
            }


def _count_steps(saved: SavedModel, uses: dict[str, Use]) -> Iterator[str]:
    """Paddle's files have powers of the betas, and not the betas or the count."""
    for name, use in uses.items():
        slots, betas = saved.slots.get(name, {}), use.part.betas
        held = [slots.pop(each) for each in POWERS if each in slots]
        if not betas or not slots or STEP in slots:
            continue
        if len(held) < len(POWERS) or held[0].dtype not in ("float32", "float64"):
            yield f"missing: the count of steps of {name}"
            continue
        powers = tuple(each.read().item() for each in held)
        if (steps := steps_of(powers, betas, held[0].dtype)) == NO_COUNT:
            yield f"the saved optimizer had other betas than {betas}: its powers of them do not fit"
        slots[STEP] = scalar(partial(int, steps))
