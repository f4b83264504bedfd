from sameloss.suite.scenarios import precision
from sameloss.suite.testcase import ScenarioTest


class TestPrecision(ScenarioTest):
    framework = "torch"
    scenarios = precision.SCENARIOS
