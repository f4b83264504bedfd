"""Each framework against the referee, and against the other, at every step."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Phase, Train
from sameloss.common.spec.scenario import Close, MatchesReferee, Scenario
from sameloss.suite.scenarios.patterns import REFEREED


def _watched(layout: Layout, layers: int = 4) -> Phase:
    return Phase(layout, REFEREED.with_model(layers=layers), (Train(8),), watch="steps")


_QUICK = {
    "one_process": _watched(Layout()),
    "two_stages": _watched(Layout(pp=2)),
    "four_stages": _watched(Layout(pp=4)),
}
_FULL = {
    "uneven_stages": _watched(Layout(pp=2), layers=5),
    "tensor_parallel": _watched(Layout(tp=2)),
    "data_parallel": _watched(Layout(dp=2)),
}
_TIERS = (("quick", _QUICK), ("full", _FULL))

SCENARIOS = tuple(
    Scenario(name, (MatchesReferee(phase),), tier)
    for tier, phases in _TIERS
    for name, phase in phases.items()
)


def _across(phase: Phase) -> tuple[MatchesReferee, MatchesReferee, Close]:
    """The referee comes first, since it can say which of the two is wrong."""
    torch, paddle = (replace(phase, framework=name) for name in ("torch", "paddle"))
    return MatchesReferee(torch), MatchesReferee(paddle), Close(paddle, torch)


ACROSS = tuple(
    Scenario(name, _across(phase), tier)
    for tier, phases in _TIERS
    for name, phase in phases.items()
)
