from sameloss.suite.scenarios import resize
from sameloss.suite.testcase import ScenarioTest


class TestResize(ScenarioTest):
    scenarios = resize.SCENARIOS
