from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import schedules
from sameloss.suite.testcase import ScenarioTest


class TestSchedules(ScenarioTest):
    framework = "paddle"
    scenarios = schedules.scenarios(BACKEND)
