from sameloss.suite.scenarios import reshard
from sameloss.suite.testcase import ScenarioTest


class TestReshard(ScenarioTest):
    scenarios = reshard.SCENARIOS


class TestOddLayouts(ScenarioTest):
    scenarios = reshard.ODD
