"""Transformers' own models, in real ranks."""

import json
import os
import re
import shlex

import numpy as np
import pytest
from helpers import ROOT, blocks

from sameloss import Layout, MatchesReferee, Phase, Scenario, Train
from sameloss.common.models.published import BY_TYPE
from sameloss.common.referee.library import LOSS, WITHOUT
from sameloss.common.spec.scenario import Case
from sameloss.common.state.places import Places
from sameloss.suite.backend.trainer import Unsupported
from sameloss.suite.judge.libraries import referee_from
from sameloss.suite.scenarios.models import recipe_for

pytest.importorskip("accelerate")

PADDLEFORMERS = os.environ.get("SAMELOSS_PADDLEFORMERS_PYTHON")
RESHARD = ("reshard", "torch:1_1_1", "torch:1_1_1", "--steps", 2, "--model")


def published(runner, config):
    recipe = recipe_for(config, steps=1)
    done = runner.ahead(Phase(Layout(), recipe, [Train(1)]).publisher)
    return recipe, done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_theta", "rope_scaling"}),
        ("phi3", {"sliding_window"}),
        ("gemma3_text", {"sliding_window"}),
        ("gpt_oss", {"rope_scaling", "sliding_window"}),
        ("qwen3_moe", {"norm_topk_prob", "rope_theta"}),
    ],
)
def test_a_setting_still_changes_the_loss_of_the_tiny_model(runner, family, settings):
    recipe, done = published(runner, BY_TYPE[family])
    right, bound = referee_from(recipe, done.history).truth(1).loss
    without = {each.tag: each.tensors[LOSS] for each in done.history.at(WITHOUT)}
    assert {name for name in without if abs(without[name] - right) > 10 * bound} >= settings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "made_up"}, "has no causal language model of the type made_up"),
        ({"model_type": "gemma3"}, "has several parts (text_config, vision_config)"),
        (BY_TYPE["llama"] | {"hidden_size": "wide"}, "refuses this configuration"),
    ],
    ids=["type", "parts", "value"],
)
def test_a_model_that_cannot_be_built_is_refused_with_the_reason(runner, config, reason):
    status, message = published(runner, config)[1].outcome
    assert status == "skip"
    assert reason in message


@pytest.mark.slow
def test_a_model_that_is_random_in_training_is_refused():
    from sameloss.torch_cases.backend.library import publishing, referee

    recipe = recipe_for(BY_TYPE["llama"])
    noisy = publishing.tiny_config(recipe.model) | {"attention_dropout": 0.5}
    network = referee.Network(noisy, Places({"none": np.ones(1)}, {}), "fp64")
    with pytest.raises(Unsupported, match="llama draws random numbers in training"):
        referee._require_repeatable(network, recipe, {})


@pytest.mark.slow
def test_a_bias_whose_true_gradient_is_zero_raises_no_false_alarm(runner):
    """Without RoPE, the bias of the keys cancels in the softmax. Adam squares its rounding."""
    phase = Phase(Layout(), recipe_for({"model_type": "opt"}, 2), [Train(2)], framework="torch")
    result = runner.result(Case("opt", Scenario("opt", [MatchesReferee(phase)])))
    assert result.status == "pass", result.message


def test_anyones_model_is_made_tiny_and_runs_none_of_its_code(command, tmp_path):
    remote = {"auto_map": {"AutoModelForCausalLM": "mine.Model", "AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(BY_TYPE["llama"] | remote))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    status, output, _ = command(*RESHARD, tmp_path, "--out", tmp_path / "out")
    assert (status, output.splitlines()[-1]) == (0, "2 passed, 0 failed, 0 skipped")
    assert "  hidden_size 4096 to 64\n" in output
    assert "  auto_map left out\n" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "mine.py", "out"]


@pytest.mark.slow
def test_a_layout_without_a_plan_is_refused(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BY_TYPE["llama"]))
    layouts = ("torch:1_1_1", "torch:1_1_2_ep2")
    status, _, error = command("reshard", *layouts, "--model", tmp_path, "--out", tmp_path / "out")
    assert (status, len(error.splitlines())) == (2, 1)
    assert "`LlamaForCausalLM` has no `ep_plan`" in error


@pytest.mark.skipif(not PADDLEFORMERS, reason="`scripts/check.sh --all models` sets it up")
def test_the_readme_finds_the_bug_of_a_pipeline(python, tmp_path):
    (block,) = (
        each for each in blocks((ROOT / "README.md").read_text(), "console") if "--model" in each
    )
    typed, *shown = block.splitlines()
    words = (*shlex.split(typed)[1:], "--out", tmp_path)
    done = python("-m", *words, SAMELOSS_PADDLEFORMERS_PYTHON=PADDLEFORMERS)
    assert done.returncode == 1
    for line in shown:
        assert re.search(".*".join(map(re.escape, line.split("…"))), done.stdout), line
