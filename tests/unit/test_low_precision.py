"""What float8 and 8-bit state may be compared with, and where they are refused."""

from dataclasses import replace

import pytest

from sameloss import (
    Close,
    Convert,
    Data,
    Identical,
    Layout,
    Load,
    MatchesReferee,
    Optimizer,
    Phase,
    Recipe,
    Referee,
    Save,
    Scenario,
    Train,
)
from sameloss.common.checkpoint.convert import convert
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import UsageError
from sameloss.suite.backend import backend_for
from sameloss.suite.explore.building import scenario_of

PLAIN = Recipe().with_model(hidden=64, dropout=0.0)
FLOAT8 = replace(PLAIN, float8="rowwise")
EIGHT_BIT = replace(PLAIN, optimizer=Optimizer(state_bits=8))
ONE_STEP = (Load(), Train(1))


def saver(recipe, layout="1_1_2", save=Save()):  # noqa: B008
    return Phase(layout, recipe, [Train(1), save, Train(1)])


def loader(first, layout=None, actions=ONE_STEP, recipe=None):
    return Phase(layout or first.layout, recipe or first.recipe, actions, first)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Recipe(float8=True),
        lambda: Optimizer(state_bits=4),
        lambda: Optimizer("sgd", state_bits=8),
    ],
)
def test_a_setting_that_does_not_exist_is_refused(build):
    with pytest.raises(UsageError, match=r"(float8|state_bits) must be"):
        build()


@pytest.mark.parametrize("recipe", [FLOAT8, EIGHT_BIT])
def test_the_referee_does_not_pretend_to_quantize(recipe):
    after_it = loader(saver(recipe), recipe=PLAIN)
    for use in (lambda: Referee(recipe), lambda: Scenario("any", [MatchesReferee(after_it)])):
        with pytest.raises(UsageError, match="the referee has no bounds"):
            use()


@pytest.mark.parametrize(
    ("phase", "reason"),
    [
        (loader(saver(EIGHT_BIT)), "no bounds for 8-bit"),
        (loader(saver(FLOAT8), "1_1_1", [Load(), Train(2)]), r"only Load\(\) and Train\(1\)"),
        (loader(saver(FLOAT8), recipe=PLAIN), "in its recipe"),
        (loader(saver(FLOAT8), "1_1_8"), "the same micro-batches"),
        (loader(saver(replace(FLOAT8, data=Data(batch=12))), "1_1_3"), "a power of two"),
    ],
)
def test_close_is_refused_where_a_code_may_differ(phase, reason):
    with pytest.raises(UsageError, match=reason):
        Scenario("any", [Close(phase, phase.after)])


@pytest.mark.parametrize(
    ("phase", "reason"),
    [
        (saver(FLOAT8, "2_1_1"), "with tensor parallelism"),
        (saver(FLOAT8, Layout(dp=2, sharding="ddp")), "with the sharding ddp"),
        (saver(EIGHT_BIT.with_model(hidden=32)), "raise Model.hidden"),
        (saver(replace(EIGHT_BIT, trained="*norm*")), "raise Model.hidden"),
        (saver(EIGHT_BIT, save=Save(background=True)), "async_save raises"),
        (loader(saver(EIGHT_BIT, Layout(pp=2, schedule="interleaved"))), "cannot be copied"),
        (loader(saver(EIGHT_BIT), "1_1_1"), "only with the layout"),
        (loader(saver(EIGHT_BIT), recipe=PLAIN), "only with the layout"),
        (loader(saver(PLAIN), recipe=EIGHT_BIT), "only with the layout"),
        (loader(saver(EIGHT_BIT), actions=[Convert(), Load()]), "no place for 8-bit"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(phase, reason):
    assert reason in backend_for("torch").obstacle(phase, "cpu")


def test_the_weights_of_an_8_bit_run_load_anywhere():
    phase = loader(saver(EIGHT_BIT), "2_1_1", [Load(weights_only=True)], PLAIN)
    assert backend_for("torch").obstacle(phase, "cpu") is None


def test_convert_refuses_8_bit_state_and_writes_nothing(tmp_path):
    Manifest("dcp", "torch", Layout(), EIGHT_BIT, 1, 8, {"step": 1}).write(tmp_path)
    with pytest.raises(UsageError, match="has 8-bit optimizer state"):
        convert(tmp_path, tmp_path / "portable")
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


@pytest.mark.parametrize("feature", [{"float8": "tensorwise"}, {"state_bits": 8}])
def test_explore_builds_an_exact_resume_that_can_run(feature):
    scenario = scenario_of("any", {"framework": "torch", "dp": 2, "resume": "native"} | feature)
    assert [type(check) for check in scenario.checks] == [Identical]
    for phase in scenario.phases:
        assert phase.recipe.is_quantized
        assert backend_for("torch").obstacle(phase, "cpu") is None
