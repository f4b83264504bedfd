"""`check --against` names the place of each porting mistake, and passes right ports."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from port_checks import FURTHER, MISTAKES, PAIR, ROOT, arguments, checked

from sameloss.suite.check.probe.trace import sketch

FORMS = "tests/trainers/port_forms.py"
QUICK = [each for each in MISTAKES if each not in FURTHER]
SAME = "--same-start"


def paired(original, port, *options, steps=2):
    return arguments(PAIR, original, port, SAME, "--steps", steps, *options)


def formed(original, port, *options):
    return arguments(FORMS, f"torch {original}", f"paddle {port}", "--steps", 3, *options)


CHECKS = {
    **{m: paired("torch", f"paddle {m}", steps=6 if "late" in m else 2) for m in QUICK},
    "right": paired("torch", "paddle probe", steps=11),
    "bf16": paired("torch bf16 micro_batches", "torch bf16 micro_batches other_order", steps=4),
    "variance": paired("torch", "paddle stock_norm"),
    "variance and more": paired("torch", "paddle stock_norm adam_beta2"),
    "ignored": paired("paddle stock_norm", "torch", "--ignore", "running_var"),
    "own start": formed("chain", "chain"),
    "named": formed("renumbered", "named", SAME),
    "renumbered": formed("renumbered", "sigmoid", SAME),
    "longer": formed("chain", "longer", SAME),
    "padded": formed("padded", "padded", SAME),
    "encoder": formed("encoder", "encoder", SAME),
    "dropout": formed("attention_dropout", "attention_dropout", SAME),
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("ports")


@pytest.fixture(scope="module")
def results(out):
    if not all(map(importlib.util.find_spec, ("torch", "paddle"))):
        pytest.skip("needs torch and paddle")
    return checked(out, CHECKS)


def assert_says(result, status, *texts):
    assert result.status == status, result.explanation
    for text in texts:
        assert text in result.explanation


@pytest.mark.parametrize("mistake", QUICK)
def test_a_mistake_is_caught_at_its_place(results, mistake):
    assert_says(results[mistake], "fail", *MISTAKES[mistake])


def test_a_failure_gives_the_lines_that_built_both_layers(results):
    lines = (ROOT / PAIR).read_text().split("\n")
    built = [at for at, line in enumerate(lines, 1) if "self.norm" in line and "LayerNorm" in line]
    said = results["layer_norm_epsilon"].message.split("\n")[1:3]
    for line, number in zip(said, built, strict=True):
        assert "(LayerNorm)" in line and line.endswith(f"port_pair.py:{number}")


def test_the_result_has_each_place_for_the_chart(results):
    layers = results["layer_norm_epsilon"].layers
    assert next(each.key for each in layers if each.ratio > 1) == "output of norm"
    assert (layers[0].where, layers[-1].where) == ("starting weights", "buffer")


def test_a_right_port_passes_and_says_what_was_compared(results):
    counts = "gradients (20), updates (20), buffers (2)"
    assert_says(
        results["right"], "pass", counts, "1 to 11: losses, learning rates", "Later batches"
    )
    assert_says(results["named"], "pass", "1 to 3: losses, batches, learning rates")
    assert_says(results["bf16"], "pass", "ulp of bfloat16", "gradients (20)")
    assert results["bf16"].closest.gap > 0


def test_a_difference_of_the_frameworks_fails_with_what_to_do(results):
    assert_says(results["variance"], "fail", "frameworks differ here", "--ignore running_var")
    assert_says(results["variance and more"], "fail", "beta2 is 0.98")
    assert_says(results["ignored"], "pass", "--ignore running_var left out", "buffers (1)")
    assert_says(results["padded"], "fail", "output of `0`", "frameworks differ here")
    assert "frameworks differ" not in results["batch_norm_momentum"].message


def test_dropout_allows_no_verdict(results):
    assert_says(results["dropout"], "skip", "`block.self_attn`", "masks cannot agree")


def test_without_same_start_the_ports_own_weights_count(results):
    assert_says(results["own start"], "fail", "starting value of `0.weight`", "add --same-start")


def test_layers_with_other_names_are_paired_as_they_run(results):
    assert_says(results["named"], "pass", "5 were paired by the order", "original's modules: 3.")
    assert_says(results["renumbered"], "fail", "`2` (Tanh)", "`2` (Sigmoid)")
    assert_says(results["longer"], "skip", "no tensor of the original for 3.weight, 3.bias")


def test_fused_projections_and_a_leading_sequence_axis_are_known(results):
    assert_says(results["encoder"], "pass", "updates (17)")


def test_the_original_computes_what_it_does_unwatched(results):
    alone = subprocess.run(
        [sys.executable, ROOT / FORMS, "torch", "encoder"], capture_output=True, text=True
    )
    losses = tuple(float(line.split()[1]) for line in alone.stdout.splitlines()[:3])
    assert [curve.losses for curve in results["encoder"].curves[:2]] == [losses] * 2


def test_the_whole_gradients_do_not_outlive_a_failed_check(results, out):
    assert list((out / "tanh_gelu").rglob("trace-0.json")) and not list(out.rglob("*.npy"))


def test_a_sketch_keeps_distances_and_misses_no_element():
    values = np.random.RandomState(0).randn(3000, 700).astype("float32")
    assert np.linalg.norm(sketch(values)) == pytest.approx(np.linalg.norm(values), rel=0.1)
    moved = values.copy()
    moved[-1, -1] += 1
    assert np.linalg.norm(sketch(moved) - sketch(values)) == pytest.approx(1)


def test_a_verdict_on_losses_alone_says_so(command, tmp_path):
    sides = ("tests/trainers/numpy_only.py", "{dir}", "{dir}", "--out", tmp_path)
    status, output, _ = command("check", *arguments(*sides))
    assert (status, "rests on the losses alone" in output) == (0, True), output
    status, output, _ = command("check", *arguments(*sides, SAME))
    assert (status, "--same-start cannot copy" in output) == (3, True), output
