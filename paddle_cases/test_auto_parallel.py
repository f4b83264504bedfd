from sameloss.suite.scenarios import auto_parallel
from sameloss.suite.testcase import ScenarioTest


class TestAutoParallel(ScenarioTest):
    framework = "paddle"
    scenarios = auto_parallel.SCENARIOS
