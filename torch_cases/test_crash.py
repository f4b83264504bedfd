from sameloss.common.spec.layout import Layout
from sameloss.suite.scenarios import crash, loaders
from sameloss.suite.testcase import ScenarioTest


class TestCrash(ScenarioTest):
    framework = "torch"
    scenarios = crash.SCENARIOS


class TestOwnLoader(ScenarioTest):
    framework = "torch"
    scenarios = loaders.scenarios("dcp", "sameloss.torch_cases.repros.loaders:Dcp", Layout(dp=2))
