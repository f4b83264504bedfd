"""The smallest scenarios in which `sameloss explore` met a fault. Each now passes or is refused."""

import pytest

from sameloss.common.spec.scenario import Case
from sameloss.suite.explore.building import scenario_of

PASS = [
    ("torch", {"precision": "bf16", "average": 0.75}),
    ("paddle", {"dp": 2, "recompute": True}),
    ("torch", {"dp": 2, "sharding": "fsdp1_orig_params", "compile": True}),
    ("paddle", {"pp": 3, "schedule": "interleaved", "irregular": True}),
    ("torch", {"implementation": "foreach", "resume": "native", "then_implementation": "loop"}),
    ("torch", {"dp": 2, "sharding": "fsdp1", "lora": 1, "resume": "native"}),
    (
        "paddle",
        {"family": "moe", "dp": 2, "sharding": "stage3", "trained": "*.weight", "resume": "native"}
        | {"evaluate": True},
    ),
]
REFUSED = [
    ("paddle", {"pp": 3, "schedule": "interleaved_fthenb", "batch": 12}, "fleet chooses"),
    ("paddle", {"pp": 3, "schedule": "interleaved_fthenb", "micro_batch": 1}, "as many"),
    ("torch", {"recompute": True, "compile": True}, "from being compiled"),
    ("paddle", {"pp": 2, "schedule": "dualpipe_v", "irregular": True}, "one shape"),
    ("paddle", {"pp": 2, "schedule": "dualpipe_v", "packed": True}, "one shape"),
    ("torch", {"cp": 2, "packed": True}, "or packing"),
    ("torch", {"dp": 2, "sharding": "fsdp1_orig_params", "optimizer": "lamb"}, "LAMB"),
    ("torch", {"pp": 2, "schedule": "zbv_zero_bubble", "compile": True}, "torch.compile"),
    ("torch", {"pp": 2, "dp": 2, "schedule": "dualpipe_v", "sharding": "zero"}, "averages_ddp"),
    ("torch", {"tp": 2, "pp": 2, "schedule": "dualpipe_v", "loss_parallel": True}, "takes_a_view"),
    ("torch", {"dp": 2, "sharding": "fsdp1", "compile": True, "resume": "native"}, "misnames"),
]


def result_of(runner, framework, choices):
    name = "_".join([framework, *(f"{key}_{value}" for key, value in choices.items())])
    name = "".join(filter(lambda letter: letter.isalnum() or letter == "_", name))
    scenario = scenario_of(name, {"framework": framework, **choices})
    return runner.result(Case(f"explored.{name}", scenario))


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "choices"), PASS)
def test_it_passes(runner, framework, choices):
    result = result_of(runner, framework, choices)
    assert result.status == "pass", result.message


@pytest.mark.parametrize(("framework", "choices", "reason"), REFUSED)
def test_it_is_refused_with_the_reason(runner, framework, choices, reason):
    result = result_of(runner, framework, choices)
    assert (result.status, reason in result.message) == ("skip", True), result.message
