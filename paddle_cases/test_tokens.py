from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.scenarios import tokens
from sameloss.suite.testcase import ScenarioTest


class TestTokens(ScenarioTest):
    scenarios = (*tokens.scenarios(BACKEND), tokens.AUTO_PARALLEL)
