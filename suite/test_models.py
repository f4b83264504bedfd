from sameloss.suite.scenarios import models
from sameloss.suite.testcase import ScenarioTest


class TestModels(ScenarioTest):
    scenarios = models.across()
