"""Splitting the sequence or the vocabulary, and dropout on tensors that are split."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.scenario import Scenario
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    REFEREED,
    by_both_routes,
    matches_and_resumes,
    resumes_exactly,
    source,
)

_QWEN2 = DEMANDING.with_model(family="qwen2", queries_per_key=2)
_SPLIT_LOSS = replace(DEMANDING, loss_parallel=True)
_HEAD_DROPOUT = DEMANDING.with_model(attention_dropout=True)

_SETUPS = {
    "sequence_parallel": ("2_1_1_sp", DEMANDING),
    "sequence_parallel_pipeline": ("2_2_1_sp", _QWEN2),
    "sequence_parallel_two_replicas": ("2_1_2_sp", DEMANDING),
    "loss_parallel": ("2_1_1", _SPLIT_LOSS),
    "loss_parallel_pipeline": ("2_2_1_sp", _SPLIT_LOSS),
    "context_parallel": ("1_1_1_cp2", DEMANDING),
    "context_parallel_two_replicas": ("1_1_2_cp2", _QWEN2),
    "context_parallel_pipeline": ("1_2_1_cp2", DEMANDING),
    "context_and_sequence_parallel": ("2_1_1_cp2_sp", _QWEN2),
}
_PAIRS = (("2_1_1_sp", "1_2_1"), ("1_1_1_cp2", "2_1_1_sp"))
_TRACKED = {
    "tracker": ("2_1_1", _HEAD_DROPOUT),
    "tracker_pipeline": ("2_2_1_sp", _HEAD_DROPOUT),
    "tracker_recompute": ("2_1_1_sp", replace(_HEAD_DROPOUT, recompute=True)),
}

SCENARIOS = (
    *(
        Scenario(name, matches_and_resumes(Layout.parse(layout), recipe))
        for name, (layout, recipe) in _SETUPS.items()
    ),
    *(
        Scenario(
            f"{first}_to_{second}",
            by_both_routes(source(Layout.parse(first), REFEREED), Layout.parse(second)),
        )
        for first, second in _PAIRS
    ),
    *(
        Scenario(name, (resumes_exactly(Layout.parse(layout), recipe),))
        for name, (layout, recipe) in _TRACKED.items()
    ),
)
