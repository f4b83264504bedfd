"""Each live check's stored recordings, replayed through the judges, give its right verdict."""

import functools
import re
from pathlib import Path

import pytest
from recorded import store
from trainers.catalogue import checks
from trainers.ports import PAIR

from sameloss.suite.check.resume import messages, rules

ROOT, CHECKS = Path(__file__).parents[2], checks()


@functools.cache
def result(name):
    group, check = CHECKS[name]
    assert name in store.stored(group).names, "record it: scripts/test_trainers.sh --record NAME"
    return store.replay(check, store.stored(group)[name])


@pytest.mark.parametrize("name", CHECKS)
def test_the_verdict(name):
    CHECKS[name][1].verify(result(name))


def test_no_recording_is_left_over():
    for group in {group for group, _ in CHECKS.values()}:
        assert set(store.stored(group).names) <= CHECKS.keys()


def test_the_manual_has_the_table_of_rules():
    words = {rules.FAIL: "fail", rules.CANNOT_TELL: "cannot tell", rules.NOTE: "note"}
    rows = re.findall(
        r"^\| (.+) \| (fail|cannot tell|note) \|$", (ROOT / "docs/check.md").read_text(), re.M
    )
    assert rows == [(rule.when, words[rule.outcome]) for rule in rules.RULES]


def test_each_rule_for_a_finding_has_its_message():
    named = {rule.name for rule in rules.RULES if rule.of is rules.Finding}
    assert named <= messages.MESSAGES.keys()


def test_a_thorough_pass_has_resumed_twice_and_been_killed_in_a_save():
    found = result("stateful --thorough")
    assert "a kill during a save (points tried: 3), 2 resumes in a row" in found.message
    assert "Not covered" not in found.message
    starts = {curve.label: curve.steps[0] for curve in found.curves}
    assert [starts[name] for name in ("resumed 1", "resumed 2", "restarted 2")] == [5, 9, 5]


def test_no_verdict_on_state_advises_a_wider_bound():
    assert not [n for n in CHECKS if n.startswith("stateful") and "--rtol" in result(n).message]


@pytest.mark.parametrize("name", ["fleet pipeline", "torch probe none", "paddle hooks none"])
def test_a_sound_trainer_gets_no_note(name):
    assert not result(name).notes


@pytest.mark.parametrize(
    ("name", "key", "where"),
    [
        ("stateful half_moments", "optimizer: first.weight exp_avg", "at the resume"),
        ("stateful shadow", "extra: shadow.last", "in step-8"),
        ("silent best forgets", "extra: best.pt", "in one run only"),
        ("silent augments forgets", "rng: Python's generator", "after the step"),
    ],
)
def test_the_result_lists_the_state_that_differs(name, key, where):
    first = result(name).differences[0]
    assert (first.key, first.where) == (key, where)


def test_a_ports_failure_gives_the_lines_that_built_both_layers():
    lines = (ROOT / PAIR).read_text().split("\n")
    built = [at for at, line in enumerate(lines, 1) if "self.norm" in line and "LayerNorm" in line]
    said = result("port layer_norm_epsilon").message.split("\n")[1:3]
    for line, number in zip(said, built, strict=True):
        assert "(LayerNorm)" in line and line.endswith(f"port_pair.py:{number}")


def test_a_ports_result_has_each_place_and_run_for_the_charts():
    found = result("port layer_norm_epsilon")
    assert next(each.key for each in found.layers if each.ratio > 1) == "output of norm"
    assert (found.layers[0].where, found.layers[-1].where) == ("starting weights", "buffer")
    labels = [curve.label for curve in found.curves]
    assert labels == ["original", "original, repeated", "original, perturbed", "port"]


def test_rounding_and_the_frameworks_differences_are_told_from_mistakes():
    assert result("port bf16").closest.gap > 0
    assert "frameworks differ" not in result("port batch_norm_momentum").message
