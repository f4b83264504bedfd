from sameloss.suite.scenarios import resume
from sameloss.suite.testcase import ScenarioTest


class TestResume(ScenarioTest):
    scenarios = resume.SCENARIOS
