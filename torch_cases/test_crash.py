from sameloss.suite.scenarios import crash
from sameloss.suite.testcase import ScenarioTest


class TestCrash(ScenarioTest):
    framework = "torch"
    scenarios = crash.SCENARIOS
