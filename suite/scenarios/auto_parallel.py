"""Layouts that the framework's auto-parallel API makes, and checkpoints that move to and from them.

A layout that is not `auto` is called manual here: in Paddle, that is fleet.
"""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.scenario import Scenario
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    REFEREED,
    matches_and_resumes,
    moves,
)

_TP, _DP = Layout(tp=2, auto=True), Layout(dp=2, auto=True)
_STAGE1, _STAGE2, _STAGE3 = (Layout(dp=2, sharding=f"stage{n}", auto=True) for n in (1, 2, 3))
_EVEN = DEMANDING.with_model(vocabulary=68)  # elsewhere, two ranks cannot split the tokens evenly

_LAYOUTS = {
    "tensor": _TP,
    "data": _DP,
    "stage1": _STAGE1,
    "stage2": _STAGE2,
    "stage3": _STAGE3,
}


SCENARIOS = (
    *(Scenario(name, matches_and_resumes(layout, DEMANDING)) for name, layout in _LAYOUTS.items()),
    Scenario("tensor_and_data", matches_and_resumes(Layout(tp=2, dp=2, auto=True), _EVEN)),
    Scenario("tensor_to_stage3", moves(REFEREED, _TP, _STAGE3)),
    Scenario("stage1_to_tensor", moves(REFEREED, _STAGE1, _TP)),
    Scenario("stage1_to_one_rank", moves(REFEREED, _STAGE1, Layout(auto=True))),
    Scenario("stage3_to_manual_tensor", moves(REFEREED, _STAGE3, Layout(tp=2))),
    Scenario("manual_tensor_to_stage1", moves(REFEREED, Layout(tp=2), _STAGE1)),
    Scenario("manual_stage3_to_tensor", moves(REFEREED, Layout(dp=2, sharding="stage3"), _TP)),
    Scenario("stage2_to_tensor_through_convert", moves(REFEREED, _STAGE2, _TP, portable=True)),
)
