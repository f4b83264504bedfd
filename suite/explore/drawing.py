"""Draws valid sets of choices. The same seed gives the same ones, whatever their results."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sameloss.common.spec.scenario import Scenario
from sameloss.suite.explore.cost import cost
from sameloss.suite.explore.features import FEATURES, LAYOUT, THEN, Choices

CANDIDATES = 6  # of which the one is taken whose pairs of features have met least
THRIFT = 2  # cheap scenarios get this many times the time of those that are drawn at any cost
# Gives the scenario that the choices stand for, or None if it is invalid or cannot run here.
Build = Callable[[Choices], Scenario | None]
Pair = tuple[tuple[str, Any], ...]


def draws(
    seed: int, frameworks: Sequence[str], build: Build, thrift: float = THRIFT
) -> Iterator[Choices]:
    """Yield choices without end. Each that is drawn at any cost is paid for by cheap ones."""
    generator, met = random.Random(seed), Counter[Pair]()
    cheap_time_due = dict.fromkeys(frameworks, 0.0)

    def novelty(choices: Choices) -> float:
        return sum(1 / (1 + met[pair]) for pair in pairs(choices))

    for framework in itertools.cycle(frameworks):
        candidates = [_draw(generator, framework, build) for _ in range(CANDIDATES)]
        if cheap_time_due[framework] > 0:
            candidates = [narrowest(each, build) for each in candidates]
            chosen = max(candidates, key=lambda each: novelty(each) / cost(each))
            cheap_time_due[framework] -= cost(chosen)
        else:
            chosen = max(candidates, key=lambda each: novelty(each) / max(1, len(pairs(each))))
            cheap_time_due[framework] += thrift * cost(chosen)
        met.update(pairs(chosen))
        yield chosen


def narrowest(choices: Choices, build: Build) -> Choices:
    """Find the cheapest layouts that have the same features. Each axis keeps two ranks or more."""
    layout = {n: v for n, v in choices.items() if n.removeprefix(THEN) in LAYOUT}
    sizes = {n: range(2, v + 1) for n, v in layout.items() if isinstance(v, int) and v > 2}

    def has_the_features(resized: Choices) -> bool:
        scenario = build(resized)
        fewer = ({n: v for n, v in resized.items() if n != name} for name in layout)
        return scenario is not None and all(build(each) != scenario for each in fewer)

    combinations = (
        dict(zip(sizes, row, strict=True)) for row in itertools.product(*sizes.values())
    )
    others = ({**choices, **each} for each in combinations if not each.items() <= choices.items())
    return min([choices, *filter(has_the_features, others)], key=cost)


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
