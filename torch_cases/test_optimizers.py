from sameloss.suite.scenarios import implementations, optimizers
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import BACKEND


class TestOptimizers(ScenarioTest):
    scenarios = optimizers.SCENARIOS


class TestImplementations(ScenarioTest):
    scenarios = implementations.scenarios(BACKEND)
