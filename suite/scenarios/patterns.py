"""The arrangements of phases that many scenarios share."""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Convert, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Check, Close, Identical, MatchesReferee, Scenario

# The run time grows with the number of tensors, and two layers are enough for two stages.
DEMANDING = Recipe().with_model(layers=2)
REFEREED = DEMANDING.without_dropout()
DIRECTIONS = (("torch", "paddle"), ("paddle", "torch"))

# An epoch has three steps, so the save is in mid-epoch and the resumed run starts a new one.
BEFORE, AFTER = 2, 3


def source(layout: Layout, recipe: Recipe, framework: str | None = None) -> Phase:
    """A phase that saves midway, and so serves as both the saver and the uninterrupted run."""
    actions = (Train(BEFORE), Save(reshardable=True), Train(AFTER))
    return Phase(layout, recipe, actions, framework=framework)


def resumed(
    first: Phase, layout: Layout | None = None, portable: bool = False, framework: str | None = None
) -> Phase:
    actions = (Convert(), Load(), Train(AFTER)) if portable else (Load(), Train(AFTER))
    return Phase(layout or first.layout, first.recipe, actions, first, framework or first.framework)


def goes_on(target: Phase) -> tuple[Check, ...]:
    """Compare with the referee and the source: exactly, if layout and framework are the same."""
    first = target.chain[0]
    same = (first.layout, first.framework) == (target.layout, target.framework)
    return (Identical if same else Close)(target, first), MatchesReferee(target)


def moves(
    recipe: Recipe, first: Layout, second: Layout, portable: bool = False
) -> tuple[Check, ...]:
    """Save in one layout and go on in another, without dropout."""
    return goes_on(resumed(source(first, recipe.without_dropout()), second, portable))


def by_both_routes(first: Phase, layout: Layout) -> tuple[Check, ...]:
    """Go on in `layout`, by the framework's own checkpoint and by the portable one."""
    routes = (resumed(first, layout, portable) for portable in (False, True))
    return tuple(check for route in routes for check in goes_on(route))


def under(recipe: Recipe, first: Phase) -> tuple[Check, ...]:
    """Go on with another recipe, by both routes. Only the referee knows where that leads."""
    routes = (resumed(first, portable=portable) for portable in (False, True))
    return tuple(MatchesReferee(replace(route, recipe=recipe)) for route in routes)


def handed_over(giver: str, first: str, taker: str, second: str, recipe: Recipe) -> Phase:
    return resumed(source(Layout.parse(first), recipe, giver), Layout.parse(second), True, taker)


def both_ways(first: str, second: str, recipe: Recipe, prefix: str = "") -> Iterator[Scenario]:
    """Hand a run over from each framework to the other."""
    for giver, taker in DIRECTIONS:
        target = handed_over(giver, first, taker, second, recipe)
        yield Scenario(f"{prefix}{giver}_to_{taker}", goes_on(target))


def resumes_exactly(layout: Layout, recipe: Recipe) -> Check:
    first = source(layout, recipe)
    return Identical(resumed(first), first)


def matches_and_resumes(layout: Layout, recipe: Recipe) -> tuple[Check, ...]:
    """Check the run against the referee without dropout, and an exact resume with dropout."""
    return MatchesReferee(source(layout, recipe.without_dropout())), resumes_exactly(layout, recipe)
