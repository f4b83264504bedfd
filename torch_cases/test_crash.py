from sameloss.common.spec.layout import Layout
from sameloss.suite.scenarios import crash, loaders
from sameloss.suite.testcase import ScenarioTest

FORMATS = "sameloss.torch_cases.backend.own_formats"


class TestCrash(ScenarioTest):
    scenarios = crash.SCENARIOS


class TestOwnLoader(ScenarioTest):
    scenarios = loaders.scenarios("dcp", f"{FORMATS}:Dcp", Layout(dp=2))
