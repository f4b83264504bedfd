from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import manager
from sameloss.suite.testcase import ScenarioTest


class TestManager(ScenarioTest):
    scenarios = manager.scenarios(BACKEND)
