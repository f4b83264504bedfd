from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import schedules
from sameloss.suite.testcase import ScenarioTest


class TestSchedules(ScenarioTest):
    scenarios = schedules.scenarios(BACKEND)
