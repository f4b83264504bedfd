from sameloss.common.models.published import BY_TYPE
from sameloss.common.spec.scenario import MatchesReferee, Scenario
from sameloss.suite.scenarios import models
from sameloss.suite.scenarios.patterns import source
from sameloss.suite.testcase import ScenarioTest

# With its published settings, Gemma 3 meets a known bug in every layout. This tests all the rest.
GEMMA = BY_TYPE["gemma3_text"]
ONE_THETA = models.recipe_for(GEMMA | {"rope_local_base_freq": GEMMA["rope_theta"]})


class TestModels(ScenarioTest):
    scenarios = (
        *models.within("paddle"),
        Scenario(
            "gemma3_text_one_theta", (MatchesReferee(source(models.SHARDED["paddle"], ONE_THETA)),)
        ),
    )
