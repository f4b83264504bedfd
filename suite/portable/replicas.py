"""Saves a whole model in a job of several ranks, of which any may call `save_portable`.

They take turns, and each compares what it has with the save of the turn before. No rank knows
whether another will come, so the first has to write before anything is compared.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sameloss.common.checkpoint import manifest, portable, portable_model
from sameloss.common.errors import CheckpointError, UsageError, require
from sameloss.common.recording import state
from sameloss.common.state.keys import Kind
from sameloss.suite.portable.links import COUNT, LinkedModel
from sameloss.suite.portable.offers import Offers
from sameloss.suite.portable.turns import turn_at

ADVICE = "If each rank has a part of the model, pass that part in a list: [model]"
_JOINED: dict[Path, int | None] = {}  # for each folder, the last save that this rank had a part in


@dataclass
class _Save:
    """What the ranks that make one save know of it."""

    number: int | None  # of its first turn
    rank: int  # whose turn that was
    step: int | None  # if the optimizer counts steps
    outline: str  # a digest of the weights' names and shapes
    values: str  # a digest too
    copies: list[str | None] = field(default_factory=list)  # each host may have its own folder
    is_split: bool = False

    def continues(self, first: "_Save") -> bool:
        """Without step counts, other values of the same weights pass for those of a later step."""
        if self.step is not None and first.step is not None:
            return self.step == first.step
        return first.is_split or self.outline != first.outline or self.values == first.values


def write_once(
    linked: LinkedModel, target: Path, offers: Offers, write: Callable[[], None]
) -> None:
    job = linked.given.job
    if not job.exchange:
        write()
        return
    shapes = {
        name: shape
        for link in linked.links
        for names, shape in zip(link.names, link.shapes, strict=True)
        for name in names
    }
    outline, values = manifest.digest(repr(sorted(shapes.items()))), offers.digest()
    with turn_at(target, job.exchange.store()) as turn:
        save = own = _Save(turn.number, job.rank, max(offers.steps, default=None), outline, values)
        first = turn.note and _Save(**turn.note)
        if first and first.number != _JOINED.get(target) and own.continues(first):
            save = first
        _JOINED[target] = save.number
        try:
            _require_replica(target, own, save)
            if portable_model.identity(target) not in save.copies:
                _require_no_loss(target, set(shapes), is_cut_off=turn.number is None)
                write()
                save.copies.append(portable_model.identity(target))
        finally:
            if save.copies:
                turn.note = asdict(save)


def _require_replica(target: Path, own: _Save, first: _Save) -> None:
    if first.is_split or own.outline != first.outline:
        first.is_split = True
        if portable_model.identity(target) in first.copies:
            _remove(target)
        raise UsageError(
            f"the ranks have different weights, so what rank {first.rank} has saved to {target} "
            f"is not the whole model, and was removed. {ADVICE}"
        )
    require(
        own.values == first.values,
        f"rank {first.rank} has saved other values to {target} than rank {own.rank} has at the "
        f"same step, so the two are not replicas. {ADVICE}",
    )


def _require_no_loss(target: Path, names: set[str], is_cut_off: bool) -> None:
    """Spare a save of which this model looks like a part."""
    try:
        about, contents = portable_model.read(target, slice(0))
    except CheckpointError:  # there is none, or the writer will say what is wrong with it
        return
    own = set(map(state.parameter_key, names))
    weights = {key for key in contents.tensors if state.kind_of(key) is Kind.PARAMETERS}
    lacking = sorted(key for key in weights - own if not key.endswith(COUNT))
    was_split = any(map(portable.RANK_FILE.fullmatch, about.files))
    # A rank that is cut off from the store cannot learn whether that save is another rank's part.
    if lacking and (is_cut_off or (was_split and own <= weights)):
        raise UsageError(
            f"{target} has {state.display_name(lacking[0])}, which this rank's model lacks, so it "
            f"is not replaced: remove it first. {ADVICE}"
        )


def _remove(target: Path) -> None:
    portable_model.require_unchanged(target)
    for name in (manifest.NAME, *portable.FILES.values()):
        (target / name).unlink()
    with suppress(OSError):  # the user may have added files
        target.rmdir()
