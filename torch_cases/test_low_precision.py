from sameloss.suite.scenarios import low_precision
from sameloss.suite.testcase import ScenarioTest


class TestLowPrecision(ScenarioTest):
    scenarios = low_precision.SCENARIOS
