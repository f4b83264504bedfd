"""Chooses the model and its optimizer among those in a checkpoint, or asks the mapping."""

import re
from collections.abc import Callable
from typing import TypeVar

from sameloss.common.checkpoint.conversion import candidates
from sameloss.common.checkpoint.conversion.candidates import Candidate
from sameloss.common.checkpoint.conversion.containers import as_prefix, beginnings, shown
from sameloss.common.checkpoint.conversion.optimizers import (
    OptimizerError,
    SavedOptimizer,
    find_optimizers,
)
from sameloss.common.checkpoint.conversion.owners import fits
from sameloss.common.checkpoint.conversion.samples import look_alike
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.mapping.storage import TABLE
from sameloss.common.errors import CheckpointError
from sameloss.common.wording import abridged

# The keys of the copies that a trainer keeps beside the model that it trains.
COPY = re.compile(r"(?<![a-z])(ema|avg|average|averaged|swa|shadow|teacher|best)(?![a-z])", re.I)
T = TypeVar("T")


class Choice:
    def __init__(self, contents: Contents) -> None:
        self.contents, self.optimizers = contents, find_optimizers(contents)
        owners = (own for each in self.optimizers for own in each.entries.values())
        self._taken = {name for own in owners for name in own.values()}
        found = candidates.candidates(contents, self._taken)
        found = _narrowed(found, lambda each: candidates.has_weights(each, contents))
        # A dictionary with a loose tensor beside its layers' is a model, unless it is a whole file.
        layered = [each.container for each in found if candidates.looks_like_layers(each)]
        around = {a for each in layered for a in beginnings(each) if a.endswith(".") or a == each}
        self.models = _narrowed(found, lambda each: each.container in around)

    def model(self, key: str | None) -> Candidate:
        if key is not None:
            return self._named(as_prefix(key, self.contents))
        found = _narrowed(self.models, lambda each: not COPY.search(each.container))
        pairs = [(m, o) for m in found for o in self.optimizers if o.entries and self._fits(o, m)]
        nearest = max((_in_common(*each) for each in pairs), default=0)
        trained = {m.container for m, o in pairs if _in_common(m, o) == nearest}
        found = _narrowed(found, lambda each: each.container in trained)
        if not found:
            raise CheckpointError("it holds no weights")
        # Trainers write the usual file of weights beside a copy in a format of their own.
        first = min(found, key=lambda each: len(each.entries))
        if not all(each is first or self._is_copy(first, each) for each in found):
            raise CheckpointError(
                f"it holds several models, in {abridged([shown(m.container) for m in found], 4)}. "
                f'Name one in a mapping, as in {TABLE}.model = "{found[0].container[:-1]}"'
            )
        return max(found, key=lambda each: len(each.entries))

    def optimizer(self, model: Candidate, key: str | None) -> SavedOptimizer | None:
        if key is not None:
            named = [e for e in self.optimizers if e.prefix == as_prefix(key, self.contents)]
            if key and not named:
                raise CheckpointError(f"it has no optimizer in {key}, which the mapping names")
            return named[0] if key else None
        others = [each for each in self.models if each.container != model.container]
        found = [
            each
            for each in _narrowed(self.optimizers, lambda each: bool(each.entries))
            if self._fits(each, model) or not any(self._fits(each, other) for other in others)
        ]
        if len(found) > 1:
            raise OptimizerError(
                f"it holds several optimizers, in {abridged([shown(o.prefix) for o in found], 4)}. "
                f'Name one in a mapping, as in {TABLE}.optimizer = "{found[0].prefix[:-1]}"'
            )
        return found[0] if found else None

    def _fits(self, optimizer: SavedOptimizer, model: Candidate) -> bool:
        """Paddle's `final.pdopt` belongs to `final.pdparams`, if there is one."""
        twin = optimizer.prefix.removesuffix(".pdopt/") + "/"
        if twin != model.container and any(each.container == twin for each in self.models):
            return False
        return fits(optimizer, model, self.contents)

    def _is_copy(self, one: Candidate, other: Candidate) -> bool:
        """The other may have a tied weight under more names."""
        tensors = self.contents.tensors
        return one.entries.keys() <= other.entries.keys() and all(
            look_alike(tensors[entry], tensors[other.entries[name]])
            for name, entry in one.entries.items()
        )

    def _named(self, prefix: str) -> Candidate:
        """All that is below the key makes up the model. The top level is above everything."""
        if not prefix and (own := [each for each in self.models if not each.container]):
            return own[0]
        free = candidates.free_tensors(self.contents, self._taken)
        if not (below := [name for name in free if name.startswith(prefix)]):
            raise CheckpointError(f"it has no weights in {shown(prefix)}, which the mapping names")
        return Candidate.of(prefix, below)


def _narrowed(items: list[T], is_likely: Callable[[T], bool]) -> list[T]:
    return list(filter(is_likely, items)) or items


def _in_common(model: Candidate, optimizer: SavedOptimizer) -> int:
    """Count the folders that they share, as DeepSpeed's two do inside a trainer's checkpoint."""
    shared = set(beginnings(model.container)) & set(beginnings(optimizer.prefix))
    return sum(each.endswith("/") for each in shared)
