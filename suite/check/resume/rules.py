"""The table that turns facts into a verdict. docs/check.md has the same rows, in the same order.

Each fact takes the first rule that fits it. The first rule with a fact that is more than a note
decides. A pass needs evidence: what differs, or was not compared, passes only where a row says why.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.recording import Form
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume.causes import Divergence
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.facts import Fact, Facts
from sameloss.suite.check.resume.saved import Compared
from sameloss.suite.check.resume.written import LoneFile
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, PASS, Finding

NOTE = PASS


class Rule(NamedTuple):
    name: str  # of its message, and of the finding that it is for
    outcome: str
    when: str  # as the manual says it
    of: type[Fact] = Finding
    fits: Callable[[Any, Comparison], bool] = lambda fact, resume: True


def _is_idle_generator(key: Key, resume: Comparison) -> bool:
    # An object of the user's has a purpose. It has shown that only if it gave a loader's seed.
    is_known = key.role is Role.GLOBAL_GENERATOR or key in resume.changing
    return key.kind is Kind.RNG and is_known and key not in resume.drawn


def _is_weight(key: Key, resume: Comparison) -> bool:
    is_kept = key.role is not Role.UNSAVED_BUFFER or key in resume.changing
    return key.kind is Kind.PARAMETERS and is_kept


def _has_shown_no_effect(key: Key, _: Comparison) -> bool:
    is_a_second_models = key.role is Role.FROZEN and bool(key.model)
    return key.kind is Kind.DATA or key.role is Role.MODE or is_a_second_models


# fmt: off
RULES = (
    Rule("loss_not_finite", CANNOT_TELL, "the loss is NaN or infinite, with no interruption"),
    Rule("loss_constant", CANNOT_TELL, "the loss and the weights never change"),
    Rule("saves_elsewhere", CANNOT_TELL, "the trainer saves its tensors outside `{dir}`"),
    Rule("ends_unsaved", CANNOT_TELL, "the training ends, and no step has followed a save"),
    Rule("no_save", CANNOT_TELL, "no save comes within `--timeout` or `--steps`"),
    Rule("not_fresh", CANNOT_TELL, "two runs on fresh folders make different steps"),
    Rule("ranks_vary", CANNOT_TELL, "two runs on fresh folders have different ranks"),
    Rule("nothing_follows", CANNOT_TELL, "the training ends at the stop"),
    Rule("counts_anew", CANNOT_TELL, "the probe's step counts from the resume"),
    Rule("stop_too_early", CANNOT_TELL, "the trainer has saved nothing by the stop"),
    Rule("starts_over", CANNOT_TELL, "the trainer has saved, and starts over all the same"),
    Rule("other_ranks", CANNOT_TELL, "the same command resumes on other ranks"),
    Rule("no_checkpoint_left", FAIL, "after a kill in a save, the trainer starts over"),
    Rule("restart_fails", FAIL, "after a kill in a save, the trainer fails"),
    Rule("no_step", FAIL, "the resumed run makes no step"),
    Rule("skips_steps", FAIL, "the resumed run goes on past the stop"),
    Rule("place_lost", FAIL, "the resumed run loads something, and counts from the first step"),
    Rule("other_masks", CANNOT_TELL, "a model with dropout steps differently in another layout"),
    Rule("unseen_draws", CANNOT_TELL, "two resumes part at once, and no generator explains that"),
    Rule("batches_vary", CANNOT_TELL, "two noisy resumes come to different batches"),
    Rule("other_training", FAIL, "the state comes back in another layout, which steps differently"),
    Rule("diverges", FAIL, "a loss, a batch, a weight, a rate or the optimizer's state differs",
         Divergence),
    Rule("step_missing", FAIL, "the resumed run leaves out a step"),
    Rule("step_added", FAIL, "the resumed run adds a step"),
    Rule("nothing_compared", CANNOT_TELL, "no run repeats a killed one, and no start was seen"),
    Rule("one_step", CANNOT_TELL, "only one loss follows a resume, and no weight is compared"),
    Rule("other_layout", CANNOT_TELL, "the losses agree in another layout, and no start was seen"),
    Rule("start_unseen", CANNOT_TELL, "the steps round differently, and no start was seen"),
    Rule("other_type", CANNOT_TELL, "the second command keeps its weights in another type"),
    Rule("per_rank", CANNOT_TELL, "the layout changes, with a hook's state or pending gradients"),
    Rule("never_shown", CANNOT_TELL, "a run that ended on a signal never showed some of its state"),

    Rule("cache", NOTE, "a non-persistent buffer has another shape, as a cache does",
         Key, lambda key, resume: resume.is_resized(key, resume.final[0].number)),
    Rule("idle_generator", NOTE, "a generator differs that gives nothing but a loader's seed",
         Key, _is_idle_generator),
    Rule("no_effect", NOTE, "a mode or a batch's form differs, and each step is the same with it",
         Key, _has_shown_no_effect),
    Rule("weights", FAIL, "a second model, or a buffer that training changes, differs to the end",
         Key, _is_weight),
    Rule("extra", FAIL, "the probe's `extra` differs by more than rounding",
         Key, lambda key, _: key.kind is Kind.EXTRA),
    Rule("saved_record", NOTE, "a saved log or time differs, or a second command's settings",
         Compared, lambda entry, _: entry.form is Form.RECORD),
    Rule("saved_tensor", FAIL, "a saved tensor differs", Compared,
         lambda entry, _: entry.form is Form.TENSOR and entry.kind is not Kind.RNG),
    Rule("lone_file", FAIL, "only one run writes or keeps a file of tensors, such as a best model",
         LoneFile, lambda file, _: file.is_certain),
    Rule("lone_file_in_doubt", CANNOT_TELL, "the same, if noise or timing may explain it",
         LoneFile),
    Rule("unread_file", CANNOT_TELL, "a saved file that sameloss cannot read has other bytes",
         Compared, lambda entry, _: entry.form is Form.BYTES),
    Rule("state_unused", NOTE, "other state differs, and the training has ended without using it",
         Key, lambda key, r: r.is_restart or (r.has_ended and key not in r.drawn)),
    Rule("saved_unused", NOTE, "another saved value differs, and the training has ended",
         Compared, lambda _, resume: resume.is_restart or resume.has_ended),
    Rule("state", CANNOT_TELL, "other state differs, such as a generator that training draws from",
         Key),
    Rule("saved_value", CANNOT_TELL, "another saved value differs, such as a count or a best score",
         Compared),

    Rule("ranks_unseen", CANNOT_TELL, "some ranks were not seen"),
    Rule("no_kill", CANNOT_TELL, "a kill during a save was asked for, and none could be made"),
    Rule("passed_over", NOTE, "the trainer resumes from an older checkpoint than its newest"),
    Rule("same_checkpoint", NOTE, "two resumes begin at the same step"),
    Rule("nothing_on_signal", NOTE, "the trainer saves nothing on the signal"),
)
# fmt: on
ACCEPTED_BY_LOSSES_ONLY = ("other_layout", "start_unseen", "ranks_unseen")


def apply(request: Request, facts: Facts) -> list[tuple[Rule, list[Fact]]]:
    """Return each rule that fits some facts, with those, in the table's order."""
    matched: dict[Rule, list[Fact]] = {rule: [] for rule in RULES}
    for fact in facts.found:
        matched[next(rule for rule in RULES if _fits(rule, fact, facts))].append(fact)
    accepted = ACCEPTED_BY_LOSSES_ONLY if request.losses_only else ()
    return [(rule, found) for rule, found in matched.items() if found and rule.name not in accepted]


def _fits(rule: Rule, fact: Fact, facts: Facts) -> bool:
    if isinstance(fact, Finding):
        return fact.name == rule.name
    return isinstance(fact, rule.of) and bool(facts.resume and rule.fits(fact, facts.resume))
