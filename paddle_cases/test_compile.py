from sameloss.suite.scenarios import compiled
from sameloss.suite.testcase import ScenarioTest


class TestCompile(ScenarioTest):
    scenarios = compiled.SCENARIOS
