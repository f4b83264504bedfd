"""Growing a recipe until given layouts can train it."""

import math
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe


def fit(recipe: Recipe, *layouts: Layout) -> Recipe:
    """Add only as many heads, tokens, layers, experts and samples as the layouts need."""
    model, data = recipe.model, recipe.data
    tp_multiple = math.lcm(*(layout.tp for layout in layouts))
    heads = _round_up(model.key_heads, tp_multiple) * model.queries_per_key
    vocabulary = model.vocabulary
    while not all(layout.fills_every_tp_rank(vocabulary) for layout in layouts):
        vocabulary += 1

    def splits(batch: int, layout: Layout) -> bool:
        micro_batches = replace(data, batch=batch).micro_batches(layout.dp)
        return batch % (layout.dp * micro_batches) == 0 and micro_batches >= layout.pp

    dp_multiple = math.lcm(*(layout.dp for layout in layouts))
    batch = _round_up(data.batch, dp_multiple)
    while not all(splits(batch, layout) for layout in layouts):
        batch += dp_multiple
    data = replace(data, batch=batch, samples=data.samples * batch // data.batch)
    return replace(recipe, data=data).with_model(
        heads=heads,
        hidden=heads * model.head_size,
        vocabulary=vocabulary,
        length=_round_up(model.length, math.lcm(*(layout.sequence_parts for layout in layouts))),
        experts=_round_up(model.experts, math.lcm(*(layout.expert_parts for layout in layouts))),
        layers=max(model.layers, *(layout.pp for layout in layouts)),
    )


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
