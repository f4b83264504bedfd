from sameloss.suite.scenarios import export
from sameloss.suite.testcase import ScenarioTest


class TestExport(ScenarioTest):
    scenarios = export.within("torch")
