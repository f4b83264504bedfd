from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import generate
from sameloss.suite.testcase import ScenarioTest


class TestGenerate(ScenarioTest):
    scenarios = generate.scenarios(BACKEND)
