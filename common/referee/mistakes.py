"""The losses that well-known mistakes would give, with uneven labels or packed documents."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sameloss.common.arrays import Array, Tensors
from sameloss.common.data import IGNORED, Batch
from sameloss.common.models.routing import Routing
from sameloss.common.referee.network import Network, token_losses
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe

CROSSING = "attention that crosses documents"
RUNNING_ON = "positions that do not restart in each document"


class Mistaken(NamedTuple):
    """The loss of a trainer that makes all of these mistakes."""

    mistakes: tuple[str, ...]
    loss: float


def mistaken_losses(
    recipe: Recipe, layout: Layout, weights: Tensors, batch: Batch, routes: Tensors
) -> Iterator[Mistaken]:
    """Compute one batch's loss under each mistake that this recipe and layout allow."""

    def losses(seen: Batch) -> Array:
        logits = Network(recipe.model, weights, "fp64", Routing(routes)).logits(seen)
        return np.asarray(token_losses(logits, seen.labels))

    if recipe.data.packed:
        yield Mistaken((CROSSING,), losses(replace(batch, mask=None)).mean())
        yield Mistaken((RUNNING_ON,), losses(replace(batch, positions=None)).mean())
        unpacked = replace(batch, mask=None, positions=None)
        yield Mistaken((CROSSING, RUNNING_ON), losses(unpacked).mean())
    if recipe.data.uneven_labels:
        right = losses(batch)
        yield Mistaken(("a mean that counts the ignored labels",), right.sum() / batch.labels.size)
        yield from _means_of_means(right, batch.labels != IGNORED, parts_by_axis(recipe, layout))


def parts_by_axis(recipe: Recipe, layout: Layout) -> dict[str, Array]:
    """For each axis that splits a batch, the part that each token is in, as [sample, position]."""
    data, length = recipe.data, recipe.model.length
    samples, positions = np.indices((data.batch, length))
    share = data.batch // layout.dp
    replicas, places = np.divmod(samples, share)
    cp_ranks = np.empty(length, np.int64)
    for rank, own in enumerate(layout.positions_by_cp_rank(length)):
        cp_ranks[own] = rank
    micro_batches = "pipeline's micro-batches" if layout.pp > 1 else "micro-batches"
    parts = {
        micro_batches: places * data.micro_batches(layout.dp) // share,
        "data-parallel ranks": replicas // layout.ep,
        "expert-parallel ranks": replicas % layout.ep,
        "context-parallel ranks": cp_ranks[positions],
    }
    return {axis: numbers for axis, numbers in parts.items() if numbers.any()}


def _means_of_means(losses: Array, counts: Array, parts: dict[str, Array]) -> Iterator[Mistaken]:
    for size in range(1, len(parts) + 1):
        for axes in itertools.combinations(parts, size):
            sizes = [parts[axis].max() + 1 for axis in axes]
            numbers = np.ravel_multi_index([parts[axis][counts] for axis in axes], sizes)
            means = [losses[numbers == number].mean() for number in np.unique(numbers)]
            mistakes = tuple(f"a mean of means over the {axis}" for axis in axes)
            # A trainer may leave out a part that has no labels, or take its mean to be 0.
            yield Mistaken(mistakes, sum(means) / len(means))
            yield Mistaken(mistakes, sum(means) / np.prod(sizes))
