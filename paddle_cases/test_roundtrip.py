from sameloss.suite.scenarios import roundtrip
from sameloss.suite.testcase import ScenarioTest


class TestRoundtrip(ScenarioTest):
    scenarios = roundtrip.SCENARIOS
