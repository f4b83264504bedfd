from sameloss.suite.scenarios import recompute
from sameloss.suite.testcase import ScenarioTest


class TestRecompute(ScenarioTest):
    scenarios = recompute.SCENARIOS
