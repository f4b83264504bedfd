from sameloss.suite.scenarios import parity
from sameloss.suite.testcase import ScenarioTest


class TestParity(ScenarioTest):
    framework = "paddle"
    scenarios = parity.SCENARIOS
