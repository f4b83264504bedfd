from sameloss.suite.scenarios import handover
from sameloss.suite.testcase import ScenarioTest


class TestHandover(ScenarioTest):
    scenarios = handover.SCENARIOS
