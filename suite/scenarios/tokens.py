"""Batches as real training has them: uneven numbers of labels, and packed documents."""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Data
from sameloss.common.spec.scenario import MatchesReferee, Scenario
from sameloss.suite.backend import Backend
from sameloss.suite.scenarios.patterns import REFEREED, both_ways, moves, source

UNEVEN = replace(REFEREED, data=Data(uneven_labels=True))
# GPT's table of positions shows whether they restart. Rotary ones look the same either way.
PACKED = replace(REFEREED, data=Data(uneven_labels=True, packed=True))
_SPLIT_LOSS = replace(PACKED, loss_parallel=True)
_EXPERTS = PACKED.with_model(family="moe", queries_per_key=2)

_SETUPS = {
    "accumulation": ("1_1_1", PACKED),
    "data_parallel": ("1_1_2", PACKED),
    "pipeline": ("1_2_1", PACKED),
    "tensor_parallel": ("2_1_1", PACKED),
    "loss_parallel": ("2_1_1", _SPLIT_LOSS),
    "context_parallel": ("1_1_1_cp2", UNEVEN),  # Torch cannot pack here
    "context_parallel_packed": ("1_1_1_cp2", PACKED),
    "expert_parallel": ("1_1_2_ep2", _EXPERTS),
}
# Each starts from a run of the cases above.
_RESHARDS = {
    "1_1_2_to_1_2_1": ("1_1_2", "1_2_1", PACKED),
    "1_2_1_to_2_1_1_sp": ("1_2_1", "2_1_1_sp", PACKED),
    "loss_parallel_to_1_1_1": ("2_1_1", "1_1_1", _SPLIT_LOSS),
    "1_1_1_cp2_to_1_1_1": ("1_1_1_cp2", "1_1_1", UNEVEN),
    "1_1_2_ep2_to_1_1_1": ("1_1_2_ep2", "1_1_1", _EXPERTS),
}


def scenarios(backend: Backend) -> Iterator[Scenario]:
    for name, (layout, recipe) in _SETUPS.items():
        yield Scenario(name, moves(recipe, Layout.parse(layout), Layout.parse(layout)))
    for name, (first, second, recipe) in _RESHARDS.items():
        yield Scenario(name, moves(recipe, Layout.parse(first), Layout.parse(second)))
    # The first sharding averages the gradients in its own way: Torch's DDP, and Paddle's stage 1.
    sharding = next(iter(backend.shardings))
    yield Scenario(sharding, (MatchesReferee(source(Layout(dp=2, sharding=sharding), PACKED)),))


AUTO_PARALLEL = Scenario(
    "auto_parallel", (MatchesReferee(source(Layout(dp=2, auto=True), PACKED)),)
)
ACROSS = tuple(both_ways("2_1_1", "1_1_1", PACKED))
