from sameloss.suite.scenarios import auto_parallel
from sameloss.suite.testcase import ScenarioTest


class TestAutoParallel(ScenarioTest):
    scenarios = auto_parallel.SCENARIOS
