"""Stored checks of ports, replayed with one thing changed."""

from dataclasses import replace

import pytest
from recorded import store
from trainers.catalogue import checks

from sameloss.suite.check.probe.trace import Trace

CHECKS = checks()


def runs_of(name):
    return store.stored(CHECKS[name][0])[name]


def verify(name, runs, status, *said, ignore=()):
    check = CHECKS[name][1]
    words = [*(f"--ignore={each}" for each in ignore), *check.arguments]
    check = replace(check, arguments=words, status=status, says=said)
    check.verify(store.replay(check, runs))


def test_the_settings_of_a_module_with_no_tensors_are_compared():
    runs = runs_of("port named")
    for label, layer, value in (("original, repeated", "2", False), ("port", "squash", True)):
        runs[label].traces[0].layers[layer].settings["approximate"] = value
    verify("port named", runs, "fail", "a setting of `2`: approximate is False")


def test_a_reserved_word_is_no_part_of_a_name():
    name = "port of Llama's theta to a pipeline"
    verify(name, runs_of(name), "fail", "output of `model.rotary_emb`", ignore=["model"])


def test_no_pattern_stands_for_a_reserved_word():
    name = "port compiled and wrong"
    verify(name, runs_of(name), "fail", "in the loss", "lo* matches no name", ignore=["lo*"])
    verify(name, runs_of(name), "fail", "in the gradient", "loss left out that", ignore=["loss"])


def test_a_parameter_outside_the_modules_must_be_ignored():
    runs = runs_of("port named")
    runs["port"].traces[0].strays.append("parameter 5")
    verify("port named", runs, "skip", "also trains parameter 5")
    verify("port named", runs, "pass", ignore=["parameter 5"])


def test_a_later_step_may_have_other_backward_passes_but_must_be_walked():
    runs = runs_of(name := "port layout ddp counted")
    later = runs["port, step 6"]
    later.traces[-1].passes += 1
    verify(name, runs, "pass", "Step 6 was compared")
    runs["port, step 6"] = replace(later, traces=later.traces[:1])
    verify(name, runs, "skip", "step 6 could not be compared")


def test_a_wrong_later_step_is_found_whatever_its_backward_passes():
    runs = runs_of(name := "port layout late mask on ranks")
    runs["port, step 7"].traces[-1].passes += 1
    verify(name, runs, "fail", "step 7, in the output of `0.padding`")


def test_a_later_loss_claims_nothing_of_a_step_that_was_not_walked():
    runs = runs_of(name := "port layout late update")
    later = runs["port, step 6"]
    runs["port, step 6"] = replace(later, traces=later.traces[:1])
    verify(name, runs, "fail", "in the loss", "That step could not be compared layer by layer.")


def test_an_ignored_weight_hides_no_other():
    runs, ignored = runs_of(name := "port layout late update"), ["0.table.weight"]
    verify(name, runs, "fail", "step 6, in the loss", "within their bound", ignore=ignored)
    reached = runs["port, step 6"].traces[-1].reached
    reached["4.weight"] = reached["4.weight"] * 1.2
    verify(name, runs, "fail", "in the weights", "above all in `0.table.weight`")
    verify(name, runs, "fail", "in the weights", "above all in `4.weight`", ignore=ignored)


@pytest.mark.parametrize(
    ("label", "evaluation", "reason"),
    [
        ("port", Trace(obstacle="shows it on only 1 of 2 ranks"), "the port shows it on only 1"),
        ("original, perturbed", None, "the original's perturbed run makes none"),
    ],
)
def test_a_note_says_why_no_evaluation_was_compared(label, evaluation, reason):
    runs = runs_of(name := "port layout evaluation")
    runs[label] = replace(runs[label], evaluation=evaluation)
    verify(name, runs, "pass", f"No evaluation was compared: {reason}")


def test_the_store_keeps_only_the_first_weights_for_a_later_step(monkeypatch):
    runs, left = runs_of(name := "port layout late update"), []

    def judged(own):
        launch, folder = own._launch, own.scratch / "store"

        def launching(job):
            if job.label == "port":
                for each in ("start-0", "start-4", "gradient-0"):
                    (folder / each).mkdir()
            if job.label == "original, step 6":
                left.extend(each.name for each in folder.iterdir())
            return launch(job)

        own._launch = launching
        return original(own)

    original = store.judged
    monkeypatch.setattr(store, "judged", judged)
    verify(name, runs, "fail")
    assert left == ["start-0"]
