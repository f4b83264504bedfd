"""Hugging Face exports: the other families, what is refused, and the checkpoint tools."""

from dataclasses import replace

import numpy as np
import pytest

from sameloss import Layout, Load, Phase, Save, Scenario, Train
from sameloss.common.checkpoint import huggingface, tensorfile
from sameloss.common.checkpoint.manifest import HUGGINGFACE, Manifest
from sameloss.common.checkpoint.store import Store, aside
from sameloss.common.spec.scenario import Case
from sameloss.suite.scenarios import export
from sameloss.suite.scenarios.patterns import DIRECTIONS, REFEREED

NOTHING = "sameloss.suite.selftest.breakages:does_nothing"


def case_of(checks, plant=None):
    return Case("export", Scenario("export", checks), plant)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "bloom"])
@pytest.mark.parametrize(("giver", "taker"), DIRECTIONS)
def test_the_other_families_export(runner, family, giver, taker):
    pytest.importorskip("transformers")
    first = export.exported(giver, Layout(tp=2), REFEREED.with_model(family=family))
    checks = (*export.loads(first, taker, Layout(tp=2)), *export.transformers_loads(first))
    result = runner.result(case_of(checks))
    assert result.status == "pass", result.message


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_load_that_does_nothing_is_red(runner, framework):
    checks = export.loads(export.exported(framework, Layout()), framework, Layout())
    plant = f"{NOTHING} sameloss.{framework}_cases.backend.training.export:load"
    result = runner.result(case_of(checks, plant))
    assert (result.status, result.lost) == ("fail", ("parameters",))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"family": "moe"}, "not moe"), ({"lora": 2}, "LoRA"), ({"queries_per_key": 2}, "grouped")],
)
def test_only_a_phase_that_meets_an_export_is_refused(changes, reason):
    recipe = REFEREED.with_model(**changes)
    saver = Phase(Layout(), recipe, [Save(huggingface=True)])
    assert reason in huggingface.obstacle(saver)
    assert reason in huggingface.obstacle(Phase(Layout(), recipe, [Load(weights_only=True)], saver))
    assert huggingface.obstacle(Phase(Layout(), recipe, [Train(1), Save()])) is None


def written(root, shapes):
    store = Store(root)
    store.begin("export")
    outline = {name: ("float32", shape) for name, shape in shapes.items()}
    zeros = (np.zeros(shape, np.float32) for shape in shapes.values())
    tensorfile.write(aside(root / "export") / "model.safetensors", outline, zeros)
    store.commit("export", Manifest(HUGGINGFACE, "torch", Layout(), export.RECIPE, 2, 16, {}))
    return root / "export"


def test_inspect_lists_an_export_and_convert_refuses_it(command, tmp_path):
    folder = written(tmp_path / "saved", huggingface.shapes(export.RECIPE.model))
    status, output, _ = command("inspect", folder)
    assert status == 0
    assert "model.layers.1.self_attn.k_proj.weight" in output
    assert "huggingface, 26 tensors" in output
    status, _, error = command("convert", folder, tmp_path / "portable")
    assert status and "it has only the weights" in error and error.count("\n") == 1
    assert not (tmp_path / "portable").exists()


def test_inspect_names_a_padded_table(command, tmp_path):
    shapes = huggingface.shapes(replace(export.RECIPE.model, vocabulary=68))
    status, _, error = command("inspect", written(tmp_path, shapes))
    assert status and "model.embed_tokens.weight is missing, unexpected or of another" in error
