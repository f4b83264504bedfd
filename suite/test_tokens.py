from sameloss.suite.scenarios import tokens
from sameloss.suite.testcase import ScenarioTest


class TestTokens(ScenarioTest):
    scenarios = tokens.ACROSS
