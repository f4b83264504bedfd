"""What fine-tuning adds: frozen weights, adapters, an untied head and an average."""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Schedule
from sameloss.common.spec.scenario import Scenario
from sameloss.suite.backend import Backend
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    both_ways,
    by_both_routes,
    matches_and_resumes,
    resumes_exactly,
    source,
    under,
)

LORA = replace(DEMANDING.with_model(lora=2), trained=("*.lora_*",))
THAWED = replace(LORA, trained=("*.lora_*", "blocks.1.*", "final_norm.*")).without_dropout()
UNTIED = DEMANDING.with_model(tied=False)
AVERAGED = replace(DEMANDING, average=0.75)
ALL_OF_IT = replace(LORA.with_model(tied=False), average=0.75).without_dropout()
STAGES, SPLIT = Layout(pp=2), Layout(tp=2)


def scenarios(backend: Backend) -> Iterator[Scenario]:
    sharded = Layout(dp=2, sharding=backend.full_sharding)
    for name, recipe in {"lora": LORA, "untied_head": UNTIED, "average": AVERAGED}.items():
        yield Scenario(name, matches_and_resumes(STAGES, recipe))
        saver = source(STAGES, recipe.without_dropout())
        yield Scenario(f"{name}_to_tensor_parallel", by_both_routes(saver, SPLIT))
    yield Scenario("lora_sharded", matches_and_resumes(sharded, LORA))
    yield Scenario("lora_sequence_parallel", matches_and_resumes(Layout(tp=2, sp=True), LORA))
    # Only the last stage has a group without decay, and the save comes before the warm-up ends.
    uneven = replace(LORA, trained=("*.lora_*", "final_norm.*"), schedule=Schedule(after=4))
    yield Scenario("stages_with_different_groups", (resumes_exactly(STAGES, uneven),))
    frozen = LORA.without_dropout()
    yield Scenario("thawed", under(THAWED, source(STAGES, frozen)))
    yield Scenario("thawed_sharded", under(THAWED, source(sharded, frozen)))
    yield Scenario("frozen_at_a_resume", under(frozen, source(Layout(), THAWED)))


ACROSS = tuple(both_ways("2_1_1", "1_2_1", ALL_OF_IT))
