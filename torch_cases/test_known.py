from sameloss.suite.scenarios.known import reproduction
from sameloss.suite.testcase import ScenarioTest

ONE_RANK = "sameloss.torch_cases.experiments.one_rank"


class TestKnown(ScenarioTest):
    framework = "torch"
    scenarios = (
        reproduction(ONE_RANK, "reading_state_takes_no_step"),
        reproduction(ONE_RANK, "load_into_fresh_optimizer"),
        reproduction(ONE_RANK, "restore_with_gradients_left"),
        reproduction(ONE_RANK, "restore_with_frozen_parameters"),
        reproduction(ONE_RANK, "fp32_moments_stay_fp32"),
        reproduction(ONE_RANK, "damaged_shard_is_refused"),
        reproduction(ONE_RANK, "padding_row_is_read"),
    )
