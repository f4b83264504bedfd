from sameloss.suite.scenarios import pipeline
from sameloss.suite.testcase import ScenarioTest


class TestPipeline(ScenarioTest):
    framework = "torch"
    scenarios = pipeline.SCENARIOS
