from sameloss.suite.scenarios import finetune
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import BACKEND


class TestFinetune(ScenarioTest):
    scenarios = finetune.scenarios(BACKEND)
