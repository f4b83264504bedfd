from sameloss.suite.scenarios import parity
from sameloss.suite.testcase import ScenarioTest


class TestParity(ScenarioTest):
    scenarios = parity.SCENARIOS
