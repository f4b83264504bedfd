from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import finetune
from sameloss.suite.testcase import ScenarioTest


class TestFinetune(ScenarioTest):
    scenarios = finetune.scenarios(BACKEND)
