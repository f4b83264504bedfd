from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import generate
from sameloss.suite.testcase import ScenarioTest


class TestGenerate(ScenarioTest):
    framework = "paddle"
    scenarios = generate.scenarios(BACKEND)
