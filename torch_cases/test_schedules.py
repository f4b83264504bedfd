from sameloss.suite.scenarios import schedules
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import BACKEND


class TestSchedules(ScenarioTest):
    scenarios = schedules.scenarios(BACKEND)
