from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import sharded
from sameloss.suite.testcase import ScenarioTest


class TestSharded(ScenarioTest):
    framework = "paddle"
    scenarios = sharded.scenarios(BACKEND)
