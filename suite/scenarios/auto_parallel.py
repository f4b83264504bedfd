"""Layouts that the framework's auto-parallel API makes, and checkpoints that move to and from them.

A layout that is not `auto` is called manual here: in Paddle, that is fleet.
"""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.scenario import Scenario
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    REFEREED,
    goes_on,
    matches_and_resumes,
    resumed,
    source,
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


def _move(name: str, first: Layout, second: Layout, portable: bool = False) -> Scenario:
    return Scenario(name, goes_on(resumed(source(first, REFEREED), second, portable)))


SCENARIOS = (
    *(Scenario(name, matches_and_resumes(layout, DEMANDING)) for name, layout in _LAYOUTS.items()),
    Scenario("tensor_and_data", matches_and_resumes(Layout(tp=2, dp=2, auto=True), _EVEN)),
    _move("tensor_to_stage3", _TP, _STAGE3),
    _move("stage1_to_tensor", _STAGE1, _TP),
    _move("stage1_to_one_rank", _STAGE1, Layout(auto=True)),
    _move("stage3_to_manual_tensor", _STAGE3, Layout(tp=2)),
    _move("manual_tensor_to_stage1", Layout(tp=2), _STAGE1),
    _move("manual_stage3_to_tensor", Layout(dp=2, sharding="stage3"), _TP),
    _move("stage2_to_tensor_through_convert", _STAGE2, _TP, portable=True),
)
