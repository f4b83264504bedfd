"""Greedy decoding, shared by the referee and both frameworks."""

from collections.abc import Callable

from sameloss.common.arrays import Array, generator
from sameloss.common.spec.recipe import Recipe

Generator = Callable[[list[int], int | None], list[int]]


def greedy(
    next_logits: Callable[[list[int]], Array],
    prompt: list[int],
    length: int,
    end: int | None,
    anyone: Callable[[bool], bool] = bool,
) -> list[int]:
    """Extend `prompt` up to `length` tokens, or to the token `end`.

    A sharded forward pass needs every rank, so a finished rank keeps running it until all have
    finished. `anyone(flag)` tells whether the flag is true on any rank.
    """
    tokens, busy = list(prompt), len(prompt) < length
    while anyone(busy):
        token = int(next_logits(tokens).argmax())
        if busy:
            tokens.append(token)
            busy = token != end and len(tokens) < length
    return tokens


def continuations(generate: Generator, recipe: Recipe, number: int) -> list[list[int]]:
    """Continue prompt `number` twice: freely, then with an end token that only prompt 0 meets.

    Taking that token from the free run makes prompt 0 end early, whatever the weights.
    """
    size = 2 + 3 * number % max(1, recipe.model.length // 2)
    random = generator(recipe.seed, f"prompt {number}")
    prompt = [int(token) for token in random.randint(recipe.model.vocabulary, size=size)]
    free = generate(prompt, None)
    return [free, generate(prompt, free[size + 2] if number == 0 else None)]
