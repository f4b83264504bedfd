from sameloss.suite.scenarios import moe
from sameloss.suite.testcase import ScenarioTest


class TestMoe(ScenarioTest):
    framework = "torch"
    scenarios = moe.SCENARIOS
