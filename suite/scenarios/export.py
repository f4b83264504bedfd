"""A sharded run is written as Hugging Face safetensors, and must give the same logits when loaded.

Each framework writes and reads them by its own route. The model's fused QKV has grouped keys, and
its vocabulary is odd, so Paddle pads it for tensor parallelism.
"""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call, Evaluate, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Check, Close, MatchesReferee, Scenario
from sameloss.suite.scenarios.patterns import BEFORE, DIRECTIONS, REFEREED

RECIPE = REFEREED.with_model(family="qwen2", queries_per_key=2)
FROM_PRETRAINED = Call(
    "sameloss.torch_cases.backend.transformers_models:evaluate_export", needs=("transformers",)
)
# Between them, each framework's two layouts have tensor parallelism, a pipeline and sharding.
TENSOR_PARALLEL = {"torch": Layout(tp=2, dp=2, sharding="fsdp2"), "paddle": Layout(tp=2, pp=2)}
OTHER = {"torch": Layout(pp=2), "paddle": Layout(dp=2, sharding="stage3")}


def exported(framework: str, layout: Layout, recipe: Recipe = RECIPE) -> Phase:
    actions = (Train(BEFORE), Save(huggingface=True), Evaluate())
    return Phase(layout, recipe, actions, framework=framework)


def loads(first: Phase, framework: str, layout: Layout) -> tuple[Check, ...]:
    second = Phase(layout, first.recipe, (Load(weights_only=True), Evaluate()), first, framework)
    return Close(second, first), MatchesReferee(second)


def transformers_loads(first: Phase) -> tuple[Check, ...]:
    """Have Transformers load the export, since our own two directions could share a mistake."""
    return (MatchesReferee(Phase(Layout(), first.recipe, (FROM_PRETRAINED,), first, "torch")),)


def within(framework: str) -> tuple[Scenario, ...]:
    first = exported(framework, TENSOR_PARALLEL[framework])
    return (Scenario("to_another_layout", loads(first, framework, OTHER[framework])),)


def _across(giver: str, taker: str) -> tuple[Scenario, ...]:
    split, other = exported(giver, TENSOR_PARALLEL[giver]), exported(giver, OTHER[giver])
    return (
        Scenario(f"{giver}_to_transformers", transformers_loads(split)),
        Scenario(f"{giver}_{split.layout}_to_{taker}", loads(split, taker, OTHER[taker])),
        Scenario(f"{giver}_{other.layout}_to_{taker}", loads(other, taker, TENSOR_PARALLEL[taker])),
    )


ACROSS = tuple(scenario for direction in DIRECTIONS for scenario in _across(*direction))
