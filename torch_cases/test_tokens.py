from sameloss.suite.scenarios import tokens
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import BACKEND


class TestTokens(ScenarioTest):
    scenarios = tokens.scenarios(BACKEND)
