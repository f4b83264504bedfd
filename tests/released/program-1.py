"""A user's program against the whole Python API of version 0.1.0. It must never need an edit."""

import unittest

import sameloss
from sameloss import (
    Close,
    Convert,
    Data,
    Evaluate,
    Generate,
    Identical,
    Layout,
    Load,
    MatchesReferee,
    Model,
    Optimizer,
    Phase,
    Recipe,
    Referee,
    Save,
    Scenario,
    ScenarioTest,
    Schedule,
    Train,
    assert_close_losses,
    assert_matches_referee,
    assert_same_losses,
    probe,
)

BY_NAME = Recipe(
    model=Model(
        family="qwen2",
        vocabulary=31,
        hidden=16,
        layers=2,
        heads=4,
        queries_per_key=2,
        length=12,
        dropout=0.1,
    ),
    data=Data(samples=12, batch=4, micro_batch=2, irregular=False, tokens=None),
    optimizer=Optimizer(
        kind="adamw",
        betas=(0.9, 0.99),
        epsilon=1e-6,
        momentum=0.0,
        weight_decay=0.05,
        decay_vectors=True,
        implementation="loop",
    ),
    schedule=Schedule(kind="step", rate=0.002, after=2, total=20, factor=0.5),
    clip=0.5,
    precision="fp32",
    recompute=False,
    seed=7,
)
BY_POSITION = Recipe(
    Model("qwen2", 31, 16, 2, 4, 2, 12, 0.1),
    Data(12, 4, 2, False, None),
    Optimizer("adamw", (0.9, 0.99), 1e-6, 0.0, 0.05, True, "loop"),
    Schedule("step", 0.002, 2, 20, 0.5),
    0.5,
    "fp32",
    False,
    7,
)
RECIPE = BY_NAME.without_dropout()
LOSSES = [3.90147177869, 3.83376966325, 3.94684862331, 3.57698026962]


class TestValues(unittest.TestCase):
    def test_arguments_keep_their_names_and_order(self):
        self.assertEqual(BY_NAME, BY_POSITION)
        self.assertEqual(RECIPE, BY_NAME.with_model(dropout=0.0))
        layout = Layout(tp=1, pp=2, dp=2, schedule="gpipe", sharding="fsdp2")
        self.assertEqual(layout, Layout(1, 2, 2, "gpipe", "fsdp2"))
        self.assertEqual((Layout.parse("2_1_3"), str(layout)), (Layout(2, 1, 3), "1_2_2"))
        save = Save(tag="a", reshardable=True, background=False, keep=2, extra=[("b", "c")])
        self.assertEqual(save, Save("a", True, False, 2, (("b", "c"),)))
        self.assertEqual(Load(tag="a", weights_only=True), Load("a", True))
        self.assertEqual((Train(steps=2), Generate(prompts=1)), (Train(2), Generate(1)))
        self.assertTrue(sameloss.__version__)

    def test_the_referee_gives_the_same_numbers(self):
        referee = Referee(recipe=RECIPE)
        assert_close_losses(actual=referee.losses(steps=4), expected=LOSSES, bound=1e-9)
        assert_close_losses(referee.losses(4), LOSSES, referee.loss_bounds(steps=4))
        assert_matches_referee(losses=LOSSES, recipe=RECIPE)
        self.assertEqual(referee.initial_weights()["blocks.1.gate.weight"].shape, (64, 16))
        batch = referee.batch(step=2)
        self.assertEqual(batch.tokens[:, 1:].tolist(), batch.labels[:, :-1].tolist())

    def test_the_assertions_fail(self):
        assert_same_losses(actual=[1.0], expected=[1.0])
        self.assertRaises(AssertionError, assert_same_losses, [1.0], [1.5])
        self.assertRaises(AssertionError, assert_close_losses, [1.0], [1.5], 0.1)
        self.assertRaises(AssertionError, assert_matches_referee, [1.0], RECIPE)
        self.assertRaises(ValueError, Layout, 0)

    def test_the_probe_does_nothing_outside_check(self):
        objects = dict.fromkeys(("model", "optimizer", "scheduler", "batch", "scaler"), object())
        self.assertIsNone(probe.step(step=1, loss=0.5, **objects))
        self.assertTrue(callable(probe.transformers_callback))
        self.assertTrue(callable(probe.lightning_callback))


REST = [Train(2), Evaluate(), Generate()]
FIRST = Phase("1_1_1", RECIPE, [Train(2), Save(), *REST])
AGAIN = Phase(Layout(), RECIPE, [Load(), *REST], FIRST, None, "steps")
ABROAD = Phase(
    layout=Layout(tp=2),
    recipe=RECIPE,
    actions=[Convert(), Load(), *REST],
    after=FIRST,
    framework="paddle",
    watch="state",
)


class TestScenarios(ScenarioTest):
    framework = "torch"
    scenarios = [
        Scenario("again", [Identical(actual=AGAIN, expected=FIRST)], "quick"),
        Scenario(
            name="abroad",
            checks=[Close(actual=ABROAD, expected=FIRST), MatchesReferee(actual=ABROAD)],
            tier="full",
        ),
    ]


if __name__ == "__main__":
    unittest.main()
