from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import implementations, optimizers
from sameloss.suite.testcase import ScenarioTest


class TestOptimizers(ScenarioTest):
    scenarios = optimizers.SCENARIOS


class TestImplementations(ScenarioTest):
    scenarios = implementations.scenarios(BACKEND)
