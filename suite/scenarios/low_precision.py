"""float8 training, and AdamW with 8-bit state. `common/spec/quantization.py` says why these
scenarios do not use the referee."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Load, Phase, Save, Train
from sameloss.common.spec.recipe import Optimizer, Recipe
from sameloss.common.spec.scenario import Check, Close, Identical, Scenario
from sameloss.suite.scenarios.patterns import BEFORE, DEMANDING, resumed, resumes_exactly

SHARDED = Layout(dp=2)
SHALLOW = DEMANDING.with_model(layers=1)
TENSORWISE = replace(SHALLOW, float8="tensorwise", precision="bf16")
ROWWISE = replace(SHALLOW, float8="rowwise")
# At this width, the shards of three matrices are large enough for 8 bits. The others stay fp32.
EIGHT_BIT = replace(SHALLOW, optimizer=Optimizer(state_bits=8)).with_model(hidden=64)


def _reshards(recipe: Recipe, first: Layout, second: Layout) -> tuple[Check, ...]:
    """The first step matches the saver's within rounding, and later ones match the portable
    route's exactly."""
    saver = Phase(first, recipe, (Train(BEFORE), Save(reshardable=True)))
    whole = replace(saver, actions=(*saver.actions, Train(1)), watch="steps")
    one_step = Phase(second, recipe, (Load(), Train(1)), whole)
    native, portable = (resumed(saver, second, route) for route in (False, True))
    return Close(one_step, whole), Identical(native, portable)


SCENARIOS = (
    Scenario("float8_tensorwise", (resumes_exactly(SHARDED, TENSORWISE),)),
    Scenario("float8_rowwise", (resumes_exactly(SHARDED, ROWWISE),)),
    Scenario(
        "float8_rowwise_1_1_2_to_1_1_1", _reshards(ROWWISE.without_dropout(), SHARDED, Layout())
    ),
    Scenario("adamw_8bit", (resumes_exactly(SHARDED, EIGHT_BIT),)),
)
