from sameloss.suite.scenarios import pipeline
from sameloss.suite.testcase import ScenarioTest


class TestPipeline(ScenarioTest):
    scenarios = pipeline.SCENARIOS
