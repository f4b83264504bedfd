from sameloss.suite.scenarios import manager
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import BACKEND


class TestManager(ScenarioTest):
    scenarios = manager.scenarios(BACKEND)
