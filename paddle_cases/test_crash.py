from sameloss.common.spec.layout import Layout
from sameloss.suite.scenarios import crash, loaders
from sameloss.suite.testcase import ScenarioTest

FORMATS = "sameloss.paddle_cases.backend.own_formats"


class TestCrash(ScenarioTest):
    scenarios = crash.SCENARIOS


class TestOwnLoader(ScenarioTest):
    scenarios = (
        *loaders.scenarios("flex", f"{FORMATS}:Flex", Layout(dp=2)),
        *loaders.scenarios("layer_files", f"{FORMATS}:LayerFiles", Layout(pp=2)),
    )
