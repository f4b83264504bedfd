from sameloss.common.spec.layout import Layout
from sameloss.suite.scenarios import crash, loaders
from sameloss.suite.testcase import ScenarioTest

FORMATS = "sameloss.torch_cases.backend.own_formats"


class TestCrash(ScenarioTest):
    framework = "torch"
    scenarios = crash.SCENARIOS


class TestOwnLoader(ScenarioTest):
    framework = "torch"
    scenarios = loaders.scenarios("dcp", f"{FORMATS}:Dcp", Layout(dp=2))
