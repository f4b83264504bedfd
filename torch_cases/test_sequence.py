from sameloss.suite.scenarios import sequence
from sameloss.suite.testcase import ScenarioTest


class TestSequence(ScenarioTest):
    scenarios = sequence.SCENARIOS
