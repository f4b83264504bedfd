"""Seeded samples, in an order that depends on the recipe alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from sameloss.common.arrays import Array, generator
from sameloss.common.errors import require
from sameloss.common.spec.recipe import Recipe

IGNORED = -100  # the default `ignore_index` of both frameworks


@dataclass(frozen=True)
class Batch:
    """Some samples. `positions` and `mask` are None unless the data is irregular or packed."""

    ids: Array
    tokens: Array
    labels: Array
    positions: Array | None = None
    # A 0 hides that key from attention. It is [sample, key], or [sample, query, key] if packed.
    mask: Array | None = None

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
        batch = self.training.select(stream[skipped : skipped + data.batch])
        if data.uneven_labels:
            batch = _with_empty_parts(batch, self.consumed // data.batch)
        self.consumed += data.batch
        return batch


def _with_empty_parts(batch: Batch, number: int) -> Batch:
    """Leave whole parts of some batches without labels, which chance alone would seldom do.

    Of every three batches, the second loses three quarters of its samples' labels, from either end
    in turn. That empties a replica, and a micro-batch of another. The third loses the middle half
    of each sample, which empties the last CP rank. Some sample always keeps its last label.
    """
    labels, (rows, length) = batch.labels.copy(), batch.labels.shape
    turn, kind = divmod(number, 3)
    if kind == 1:
        from_one_end = labels[::-1] if turn % 2 else labels
        from_one_end[: 3 * rows // 4] = IGNORED
    elif kind == 2:
        labels[:, length // 4 : 3 * length // 4] = IGNORED
    return replace(batch, labels=labels)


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
    if recipe.data.packed:
        positions, mask = _documents(recipe, count)
    labels = text[:, 1:].copy()
    if recipe.data.uneven_labels:  # as in fine-tuning, where a prompt has no labels
        prompts = generator(recipe.seed, "prompt lengths").randint(model.length, size=(count, 1))
        labels[np.arange(model.length) < prompts] = IGNORED
    return Batch(np.arange(count), text[:, :-1].copy(), labels, positions, mask)


def _documents(recipe: Recipe, count: int) -> tuple[Array, Array]:
    """The positions and masks of samples that each have two or more documents, if two fit."""
    length, random = recipe.model.length, generator(recipe.seed, "documents")
    steps, chances = np.arange(length, dtype=np.int64), random.rand(count, length)
    chances[:, 0] = 1  # so that the least is at a later position
    begins = (chances < 0.25) | (chances == chances.min(1, keepdims=True))
    starts = np.maximum.accumulate(np.where(begins, steps, 0), axis=1)
    return steps - starts, (starts[:, :, None] == starts[:, None, :]).astype(np.int64)
