"""Mixed precision. Master weights and the loss scaler are state like any other."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.scenario import Scenario
from sameloss.suite.scenarios import roundtrip
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    matches_and_resumes,
    moves,
)

BF16 = replace(DEMANDING, precision="bf16")
FP16 = replace(DEMANDING, precision="fp16")  # its first step overflows, and so is skipped

SCENARIOS = (
    Scenario("bf16", matches_and_resumes(Layout(dp=2), BF16)),
    Scenario("bf16_pipeline", matches_and_resumes(Layout(pp=2), BF16)),
    Scenario("fp16", matches_and_resumes(Layout(), FP16)),
    Scenario("fp16_pipeline", matches_and_resumes(Layout(pp=2), FP16)),
    Scenario("fp16_through_convert", moves(FP16, Layout(), Layout(dp=2), portable=True)),
    Scenario(
        "bf16_roundtrip_with_recompute",
        roundtrip.round_trip(replace(roundtrip.RECIPE, precision="bf16", recompute=True)),
    ),
)
