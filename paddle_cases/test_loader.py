from sameloss.suite.scenarios import data_loader
from sameloss.suite.testcase import ScenarioTest


class TestLoader(ScenarioTest):
    scenarios = data_loader.SCENARIOS
