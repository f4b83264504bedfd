from sameloss.suite.scenarios import generate
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import BACKEND


class TestGenerate(ScenarioTest):
    framework = "torch"
    scenarios = generate.scenarios(BACKEND)
