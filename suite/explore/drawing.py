"""Draws valid sets of choices. The same seed gives the same ones, whatever their results."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sameloss.common.spec.scenario import Scenario
from sameloss.suite.explore.features import FEATURES, Choices

CANDIDATES = 6  # of which the one is taken whose pairs of features have met least
# Gives the scenario that the choices stand for, or None if it is invalid or cannot run here.
Build = Callable[[Choices], Scenario | None]
Pair = tuple[tuple[str, Any], ...]


def draws(seed: int, frameworks: Sequence[str], build: Build) -> Iterator[Choices]:
    generator, met = random.Random(seed), Counter[Pair]()

    def novelty(choices: Choices) -> float:
        own = pairs(choices)
        return sum(1 / (1 + met[pair]) for pair in own) / max(1, len(own))

    for framework in itertools.cycle(frameworks):
        chosen = max((_draw(generator, framework, build) for _ in range(CANDIDATES)), key=novelty)
        met.update(pairs(chosen))
        yield chosen


def pairs(choices: Choices) -> list[Pair]:
    named = sorted(item for item in choices.items() if item[0] != "seed")
    return list(itertools.combinations(named, 2))


def _draw(generator: random.Random, framework: str, build: Build) -> Choices:
    """Start from the plainest scenario, and keep each change that is valid and has an effect."""
    choices: Choices = {"framework": framework}
    scenario = build(choices)
    for name, (chance, (_, *values)) in FEATURES.items():
        if generator.random() < chance:
            weights = [_WEIGHTS.get((name, value), 1) for value in values]
            for value in dict.fromkeys(generator.choices(values, weights, k=3 * len(values[:9]))):
                changed = {**choices, name: value}
                if (built := build(changed)) and built != scenario:
                    choices, scenario = changed, built
                    break
    return choices


# Two ranks on an axis show most of what three do, and leave room for the other axes.
_WEIGHTS = {(axis, 2): 4 for axis in ("tp", "pp", "dp", "then_tp", "then_pp", "then_dp")} | {
    ("family", "moe"): 2,
    ("resume", "native"): 8,
    ("resume", "portable"): 4,
}
