from sameloss.suite.scenarios import reshard
from sameloss.suite.testcase import ScenarioTest


class TestReshard(ScenarioTest):
    framework = "paddle"
    scenarios = reshard.SCENARIOS


class TestOddLayouts(ScenarioTest):
    framework = "paddle"
    scenarios = reshard.ODD
