from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call, Phase
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Holds, Scenario
from sameloss.suite.scenarios import generate
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import BACKEND


class TestGenerate(ScenarioTest):
    scenarios = generate.scenarios(BACKEND)


def through_transformers(sharding: str) -> Scenario:
    def phase(function: str, after: Phase | None = None) -> Phase:
        name = f"sameloss.torch_cases.backend.transformers_generate:{function}"
        call = Call(name, (sharding,), needs=("transformers",))
        return Phase(Layout(dp=2), Recipe(), (call,), after)

    return Scenario(sharding, (Holds(phase("load_and_generate", phase("generate_and_save"))),))


class TestTransformersGenerate(ScenarioTest):
    scenarios = (through_transformers("fsdp1"), through_transformers("fsdp2"))
