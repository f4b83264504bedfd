"""Seeded samples, in an order that depends on the recipe alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sameloss.common.arrays import Array, generator
from sameloss.common.errors import require
from sameloss.common.spec.recipe import Recipe


@dataclass(frozen=True)
class Batch:
    """Some samples. `positions` and `mask` are None unless the recipe's data is irregular."""

    ids: Array
    tokens: Array
    labels: Array
    positions: Array | None = None
    mask: Array | None = None  # a 0 hides that key from attention

    def select(self, rows: slice | Array) -> Batch:
        positions = None if self.positions is None else self.positions[rows]
        mask = None if self.mask is None else self.mask[rows]
        return Batch(self.ids[rows], self.tokens[rows], self.labels[rows], positions, mask)

    def share(self, index: int, count: int) -> Batch:
        size = len(self.ids) // count
        return self.select(slice(index * size, (index + 1) * size))


class Sampler:
    """An endless stream of global batches. Its whole state is the count of samples consumed."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.consumed = 0
        data = recipe.data
        samples = _samples(recipe, data.samples + data.batch)
        self.training = samples.select(slice(data.samples))
        self.held_out = samples.select(slice(data.samples, None))

    def seek(self, consumed: int) -> None:
        self.consumed = consumed

    def order(self, epoch: int) -> Array:
        return generator(self.recipe.seed, f"epoch {epoch}").permutation(self.recipe.data.samples)

    def next_batch(self) -> Batch:
        data = self.recipe.data
        first, skipped = divmod(self.consumed, data.samples)
        last = (self.consumed + data.batch - 1) // data.samples
        stream = np.concatenate([self.order(epoch) for epoch in range(first, last + 1)])
        self.consumed += data.batch
        return self.training.select(stream[skipped : skipped + data.batch])


def _samples(recipe: Recipe, count: int) -> Batch:
    model, random = recipe.model, generator(recipe.seed, "samples")
    size = count * (model.length + 1)
    if recipe.data.tokens:
        text = np.load(recipe.data.tokens, allow_pickle=False).ravel()[:size]
        require(len(text) == size, f"{recipe.data.tokens} has {len(text)} of {size} tokens needed")
    else:
        text = random.randint(model.vocabulary, size=size)
    text = text.astype(np.int64).reshape(count, -1)
    positions = mask = None
    if recipe.data.irregular:
        positions = random.randint(model.length, size=(count, model.length), dtype=np.int64)
        mask = (random.rand(count, model.length) < 0.7).astype(np.int64)
    return Batch(np.arange(count), text[:, :-1].copy(), text[:, 1:].copy(), positions, mask)
