from sameloss.suite.scenarios import roundtrip
from sameloss.suite.testcase import ScenarioTest


class TestRoundtrip(ScenarioTest):
    framework = "paddle"
    scenarios = roundtrip.SCENARIOS
