"""Recomputed activations must get the dropout masks that they had the first time."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.scenario import Identical, Scenario
from sameloss.suite.scenarios.patterns import DEMANDING, resumes_exactly, source

RECOMPUTING = replace(DEMANDING, recompute=True)

SCENARIOS = tuple(
    Scenario(
        name,
        (
            Identical(source(layout, RECOMPUTING), source(layout, DEMANDING)),
            resumes_exactly(layout, RECOMPUTING),
        ),
    )
    for name, layout in (
        ("one_process", Layout()),
        ("two_stages", Layout(pp=2)),
        ("tensor_parallel", Layout(tp=2)),
    )
)
