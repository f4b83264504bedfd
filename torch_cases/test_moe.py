from sameloss.suite.scenarios import moe
from sameloss.suite.testcase import ScenarioTest


class TestMoe(ScenarioTest):
    scenarios = moe.SCENARIOS
