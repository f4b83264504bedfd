from sameloss.suite.scenarios import optimizers
from sameloss.suite.testcase import ScenarioTest


class TestOptimizers(ScenarioTest):
    framework = "torch"
    scenarios = optimizers.SCENARIOS
