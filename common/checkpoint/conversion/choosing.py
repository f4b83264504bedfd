"""Chooses the model and its optimizer among those in a checkpoint, or asks the mapping."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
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
        self._by_container = {each.container: each for each in self.models}

    def model(self, key: str | None) -> Candidate:
        if key is not None:
            return self._named(as_prefix(key, self.contents))
        found = _narrowed(self.models, lambda each: not COPY.search(each.container))
        trained = self._trained(found)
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
        others = {self._form(e): e for e in self.models if e.container != model.container}

        def is_anothers(optimizer: SavedOptimizer) -> bool:
            twin = self._twin(optimizer)
            owners = others.values() if twin is None else [self._by_container[twin]]
            return any(self._fits(optimizer, e) for e in owners if e.container != model.container)

        found = [
            each
            for each in _narrowed(self.optimizers, lambda each: bool(each.entries))
            if self._fits(each, model) or not is_anothers(each)
        ]
        if len(found) > 1:
            raise OptimizerError(
                f"it holds several optimizers, in {abridged([shown(o.prefix) for o in found], 4)}. "
                f'Name one in a mapping, as in {TABLE}.optimizer = "{found[0].prefix[:-1]}"'
            )
        return found[0] if found else None

    def _trained(self, models: list[Candidate]) -> set[str]:
        """Those that share the most folders with an optimizer that fits, as DeepSpeed's two do."""
        # A folder may have thousands of saves, so only one optimizer of each form is tried.
        near: dict[tuple[str, str | None], dict[Hashable, SavedOptimizer]] = defaultdict(dict)
        for each in (each for each in self.optimizers if each.entries):
            shapes = (self._shape(name) for own in each.entries.values() for name in own.values())
            form = tuple((owner, *own) for owner, own in each.entries.items()), tuple(shapes)
            for folder in _folders(each.prefix):
                near[folder, self._twin(each)][form] = each
        depths = {}
        for model in models:
            for depth, folder in enumerate(_folders(model.container)):
                optimizers = *near[folder, None].values(), *near[folder, model.container].values()
                if any(self._fits(each, model) for each in optimizers):
                    depths[model.container] = depth
        deepest = max(depths.values(), default=0)
        return {container for container, depth in depths.items() if depth == deepest}

    def _shape(self, entry: str) -> Hashable:
        return tensor.shape if (tensor := self.contents.tensors.get(entry)) else None

    def _form(self, model: Candidate) -> Hashable:
        """All that decides whether an optimizer fits it."""
        own_names = self.contents.paddle_names
        return tuple((name, self._shape(e), own_names.get(e)) for name, e in model.entries.items())

    def _twin(self, optimizer: SavedOptimizer) -> str | None:
        """Paddle's `final.pdopt` belongs to `final.pdparams`, if there is one."""
        twin = optimizer.prefix.removesuffix(".pdopt/") + "/"
        return twin if twin in self._by_container else None

    def _fits(self, optimizer: SavedOptimizer, model: Candidate) -> bool:
        is_free = self._twin(optimizer) in (None, model.container)
        return is_free and fits(optimizer, model, self.contents)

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


def _folders(prefix: str) -> list[str]:
    return ["", *(each for each in beginnings(prefix) if each.endswith("/"))]
