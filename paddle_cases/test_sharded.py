from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import sharded
from sameloss.suite.testcase import ScenarioTest


class TestSharded(ScenarioTest):
    scenarios = sharded.scenarios(BACKEND)
