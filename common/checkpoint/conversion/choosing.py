"""Chooses the model and its optimizer among those in a checkpoint, or asks the mapping."""

import re
from collections.abc import Callable
from typing import TypeVar

from sameloss.common.checkpoint.conversion import candidates
from sameloss.common.checkpoint.conversion.candidates import Candidate
from sameloss.common.checkpoint.conversion.containers import as_prefix, beginnings, shown
from sameloss.common.checkpoint.conversion.optimizers import OptimizerError, SavedOptimizer
from sameloss.common.checkpoint.conversion.owners import fits
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.mapping.storage import TABLE
from sameloss.common.errors import CheckpointError
from sameloss.common.wording import abridged

# The keys of the copies that a trainer keeps beside the model that it trains.
COPY = re.compile(r"(?<![a-z])(ema|avg|average|averaged|swa|shadow|teacher|best)(?![a-z])", re.I)
T = TypeVar("T")


def choose_model(
    contents: Contents, optimizers: list[SavedOptimizer], key: str | None
) -> Candidate:
    taken = {name for each in optimizers for own in each.entries.values() for name in own.values()}
    found = candidates.candidates(contents, taken)
    if key is not None:
        return _named(contents, taken, found, as_prefix(key, contents))
    found = _narrowed(found, lambda each: candidates.has_weights(each, contents))
    found = _narrowed(found, candidates.looks_like_layers)
    found = _narrowed(found, lambda each: not COPY.search(each.container))
    pairs = [(m, o) for m in found for o in optimizers if o.entries and fits(o, m, contents)]
    nearest = max((_in_common(*each) for each in pairs), default=0)
    trained = {m.container for m, o in pairs if _in_common(m, o) == nearest}
    found = _narrowed(found, lambda each: each.container in trained)
    # Trainers write the usual file of weights beside a copy in a format of their own.
    if all(
        each.entries.keys() >= other.entries.keys()
        for each in found
        for other in found
        if not other.container
    ):
        found = _narrowed(found, lambda each: not each.container)
    if not found:
        raise CheckpointError("it holds no weights")
    if len(found) > 1:
        raise CheckpointError(
            f"it holds several models, in {abridged([shown(m.container) for m in found], 4)}. "
            f'Name one in a mapping, as in {TABLE}.model = "{found[0].container[:-1]}"'
        )
    return found[0]


def choose_optimizer(
    contents: Contents, optimizers: list[SavedOptimizer], model: Candidate, key: str | None
) -> SavedOptimizer | None:
    if key is not None:
        named = [each for each in optimizers if each.prefix == as_prefix(key, contents)]
        if key and not named:
            raise CheckpointError(f"it has no optimizer in {key}, which the mapping names")
        return named[0] if key else None
    found = _narrowed(optimizers, lambda each: bool(each.entries))
    found = _narrowed(found, lambda each: fits(each, model, contents))
    if len(found) > 1:
        raise OptimizerError(
            f"it holds several optimizers, in {abridged([shown(o.prefix) for o in found], 4)}. "
            f'Name one in a mapping, as in {TABLE}.optimizer = "{found[0].prefix[:-1]}"'
        )
    return found[0] if found else None


def _named(contents: Contents, taken: set[str], found: list[Candidate], prefix: str) -> Candidate:
    """The key is that of one dictionary of weights, or else of several that make up the model."""
    own = [m for m in found if m.container == prefix and candidates.has_weights(m, contents)]
    below = [name for name in candidates.free_tensors(contents, taken) if name.startswith(prefix)]
    if not below:
        raise CheckpointError(f"it has no weights in {shown(prefix)}, which the mapping names")
    return own[0] if own else Candidate.of(prefix, below)


def _narrowed(items: list[T], is_likely: Callable[[T], bool]) -> list[T]:
    return list(filter(is_likely, items)) or items


def _in_common(model: Candidate, optimizer: SavedOptimizer) -> int:
    """Count the folders that they share, as DeepSpeed's two do inside a trainer's checkpoint."""
    shared = set(beginnings(model.container)) & set(beginnings(optimizer.prefix))
    return sum(each.endswith("/") for each in shared)
