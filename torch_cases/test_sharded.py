from sameloss.suite.scenarios import sharded
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import BACKEND


class TestSharded(ScenarioTest):
    scenarios = sharded.scenarios(BACKEND)
