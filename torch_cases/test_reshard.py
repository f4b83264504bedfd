from sameloss.suite.scenarios import reshard
from sameloss.suite.testcase import ScenarioTest


class TestReshard(ScenarioTest):
    framework = "torch"
    scenarios = reshard.SCENARIOS


class TestOddLayouts(ScenarioTest):
    framework = "torch"
    scenarios = reshard.ODD
