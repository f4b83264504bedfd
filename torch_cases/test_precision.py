from sameloss.suite.scenarios import precision
from sameloss.suite.testcase import ScenarioTest


class TestPrecision(ScenarioTest):
    scenarios = precision.SCENARIOS
