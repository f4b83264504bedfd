"""Words the facts of a resume, under the rule that each has met."""

import math
import shlex
from collections.abc import Sequence
from typing import Any

from sameloss.common.state.keys import Key, Kind
from sameloss.common.wording import abridged
from sameloss.suite.check import messages
from sameloss.suite.check.messages import loss_differs, named, state_differs
from sameloss.suite.check.recording import Form, sort_of
from sameloss.suite.check.resume.causes import Divergence
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.facts import Facts
from sameloss.suite.check.resume.rules import Rule
from sameloss.suite.check.resume.saved import Compared
from sameloss.suite.check.resume.written import LoneFile
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, PASS, Finding, verdict
from sameloss.suite.results import Difference, Result

MOST_ROWS = 50  # of each kind, in the report's table of what differs
SAFE_SAVES = (
    "Write each checkpoint under a name that a restart does not look for, rename it when it is "
    "whole, and only then delete the one before."
)
MESSAGES = messages.MESSAGES | {
    "nothing_follows": "Nothing follows step {stop} to compare. Choose an earlier --stop-at.",
    "counts_anew": "After the stop, what the command calls step {first} has the loss of step "
    "{alike}.\nGive the probe a step that counts on across resumes.",
    "saves_elsewhere": "The command has saved to {path}, which is not in {{dir}}.\nMake it save to "
    "{{dir}} ($SAMELOSS_DIR), or pass its folder as --dir. If it saves to {{dir}} later, pass a "
    "--stop-at past that save.",
    "ends_unsaved": "The training ended after {run.numbers:span}, and no step followed a save to "
    "{{dir}}.\nMake it save before its end. If it saves to another folder, pass that as --dir.",
    "no_save": "No save to {{dir}} came in {run.numbers:span}.\nMake it save more often, or go "
    "further with {option}. If it saves to another folder, pass that as --dir.",
    "stop_too_early": "The command had saved nothing to {{dir}} by step {stop}, so it started "
    "over.\nTry a later stop{later}.",
    "starts_over": "The restart began again from step {first}, although {{dir}} held "
    "{save.paths[0]}, saved after step {save.step}.\nIf it needs an option to resume, give the "
    "command with that option as --resume-with. If that save was no whole checkpoint yet, pass a "
    "later --stop-at.",
    "other_ranks": "Ranks {reference.ranks} made steps before the stop, and {run.ranks} after it. "
    "For another world size, use --resume-with.",
    "no_checkpoint_left": "The restart started over: it went on from no earlier checkpoint.",
    "restart_fails": "{error}",
    "no_step": "Started again after step {stop}, the command made no step. The uninterrupted run "
    "goes on to step {last}.",
    "skips_steps": "The resumed run goes on at step {first}, although it was killed at step "
    "{stop}.\nNot restored: data. It skips steps that no checkpoint can hold.",
    "place_lost": "The resumed run starts again at step {first}, with another loss than a fresh "
    "run's.\nNot restored: data. It loaded something, but not its place in the training.",
    "other_masks": "The whole state came back, but step {number} differs. The model draws random "
    "numbers, as dropout does, and their places depend on the layout.\nFor this check, turn "
    "dropout off in both commands.",
    "unseen_draws": "All that was seen came back, but two resumes of one checkpoint have losses "
    "{right.loss:.7g} and {step.loss:.7g} at step {step.number}.\nThe training draws random "
    "numbers that no generator in sight explains. Seed their source, and save it.",
    "batches_vary": "The whole state came back, but two resumes of one checkpoint have different "
    "batches at step {number}.\nIf the batches follow the noisy weights, pass --ignore data. "
    "Otherwise seed what draws them, and save it.",
    "other_training": "The whole state came back, but step {number} differs by more than rounding: "
    "{gaps}.\nThe two commands do not train alike. Keep the global batch the same, or compare them "
    "layer by layer with --against.",
    "nothing_compared": "The run that was stopped does not repeat the uninterrupted one, and the "
    "state with which the restart began was not compared. So nothing shows what should follow.\n"
    "Seed the trainer, and make its steps repeat bit for bit.",
    "start_unseen": "The steps agree within their bound, but the state with which step {number} "
    "began was not seen in both runs, so no tensor was compared.\nMake the steps repeat bit for "
    "bit, or pass --losses-only.",
    "other_type": "The steps agree, but the two commands keep {keys:some} in different types, so "
    "those were not compared.\nUse the same types, or pass --losses-only.",
    "per_rank": "The steps agree, but each rank has its own {keys:some}, which cannot be compared "
    "in another layout.\nCheck the same layout too, and leave that out here with --ignore.",
    "never_shown": "The run that saved ended before step {number}, and no other run repeats it. So "
    "{keys:some} could not be compared.\nCheck it without --signal too, and leave that out here "
    "with --ignore.",
    "apart": "The run that was stopped does not repeat the uninterrupted one, so no loss after the "
    "resume was compared.",
    "resume_noise": "The command has rounding noise: two resumes of one checkpoint differ by "
    "{spread:.2g} of the loss. So later steps were not compared bit for bit, and the bound is "
    "{bound:.2g} of the loss.",
    "noise_grows": "The noise outgrows the bound after step {last}, so no later loss was compared.",
    "rounding_grows": "Rounding outgrows the bound after step {last}, so no later loss was "
    "compared.",
    "other_losses": "The two layouts show different parts of the loss to the hooks, so no loss was "
    "compared. The first step's gradients and weights agree.",
    "step_missing": "The resumed run does not make step {number}, and the uninterrupted one does.",
    "step_added": "The resumed run makes step {number}, and the uninterrupted one does not.",
    "one_step": "Only {run.numbers:span} could be compared after a resume, and lost optimizer "
    "state shows a step later.\nLeave two steps or more after each --stop-at.",
    "other_layout": "The losses are the same in {run.numbers:span}, but no tensor was compared: "
    "the two commands have other ranks or shapes, and no hook saw both begin that step. Lost "
    "moments or a lost average can leave the losses as they are.\nCheck a resume in the same "
    "layout too. To accept a verdict on the losses alone, pass --losses-only.",
    "no_kill": "It resumes, but no kill could be made in a save. Up to step {last}, no process of "
    "this machine saved to {{dir}} after step {after} and then made another step.\nSave more "
    "often, choose an earlier --stop-at, or raise --steps.",
    "passed_over": "It resumed from an older checkpoint, that of step {used.step}. A newer one was "
    "passed over: {newer.paths[0]}, saved after step {newer.step}.",
    "same_checkpoint": "Two resumes began at the same step: put a save between the stops.",
    "nothing_on_signal": "It saved nothing on {signal}.",
}
LOST_PLACE = ("skips_steps", "place_lost")
REASONS = {
    "": "{difference}.",
    "drawn": "{difference}, and the training drew from it.",
    "drew_the_batch": "{difference}, and the batch of step {step} was drawn with it.",
    "same_batch": "The first loss differs on the same batch and random state.",
    "wrong_step": "What it calls step {first} starts with the state of step {step}: it goes on "
    "from the wrong step.",
    "saved_late": "The checkpoint goes on with the batch of step {first}, but it holds the weights "
    "with which step {step} began. A save in the background has read live tensors while the "
    "training went on: copy them before it starts.",
    "other_state": "All that was seen is the same at the resume. Look for other state, such as a "
    "plain attribute or a counter, and give it to the probe as `extra=`.",
    "too_little_seen": "Too little was seen to name the cause: give the probe `model=`, "
    "`optimizer=`, `batch=` and `extra=`.",
    "no_tensors": "To learn the cause, check a resume in the same layout, with its tensors.",
}
SAVED = {
    Form.TENSOR: "the next checkpoint differs: {where}",
    Form.COUNTER: "a saved counter differs ({where})",
    Form.VALUE: "a saved value differs ({where})",
    Form.RECORD: "a saved log, time or setting differs ({where})",
    Form.BYTES: "a file that sameloss cannot read differs ({where})",
}
LONE = {
    "extra": "only the resumed run writes {path} after step {step}",
    "missing": "only the uninterrupted run writes {path} after step {step}",
    "deleted": "the resumed run deletes {path}, which the uninterrupted one keeps",
}
# Some facts of one kind of state: in words, as a pattern for --ignore, and as the report's rows.
Described = tuple[str, str, list[Difference]]


def worded(rule: Rule, found: Sequence[Any], facts: Facts) -> Result:
    """Word the facts that have met a rule, as if it alone decided."""
    if rule.of is Divergence:
        return _divergence(found[0])
    if rule.of is Finding:
        lost = (str(Kind.DATA),) if rule.name in LOST_PLACE else ()
        return verdict(rule.outcome, messages.said(found[0], MESSAGES), lost=lost)
    describe: Any = {Key: _state, Compared: _saved, LoneFile: _lone_file}[rule.of]
    assert facts.resume
    resume, kinds = facts.resume, list(dict.fromkeys(each.kind for each in found))
    described = (describe([each for each in found if each.kind is k], resume) for k in kinds)
    texts, patterns, tables = zip(*described, strict=True)
    rows, last = tuple(row for t in tables for row in t[:MOST_ROWS]), resume.pairs[-1][0].number
    ignore = f"If it is no state, leave it out with --ignore {shlex.quote(patterns[0])}."
    if rule.outcome == PASS:
        return verdict(PASS, *(f"Without effect up to step {last}: {text}." for text in texts))
    if rule.outcome == CANNOT_TELL:
        doubt = f"The training is the same up to step {last}, but {texts[0]}. That may tell later."
        advice = f"Restore it, or use --thorough or raise --steps until it takes effect. {ignore}"
        return verdict(CANNOT_TELL, doubt, advice, differences=rows)
    lines = [
        f"Resumed at step {resume.number}, the run has the losses of the uninterrupted "
        "one, but not all its state."
    ]
    lines += [f"Not restored: {k}. {_sentence(t)}." for k, t in zip(kinds, texts, strict=True)]
    lines += [ignore] if kinds[0] is Kind.EXTRA else []
    return verdict(FAIL, *lines, lost=tuple(map(str, kinds)), differences=rows)


def _divergence(divergence: Divergence) -> Result:
    resume, step, keys, loss = divergence.resume, divergence.step, divergence.keys, divergence.loss
    ranks, in_the_loss = len(resume.reference.ranks), loss and loss_differs(loss, resume.bound)
    first = state_differs(keys, divergence.states, ranks) if keys else in_the_loss
    lines = [
        f"Resumed at step {resume.number}, the run leaves the uninterrupted one at step "
        f"{step.number}: {first}."
    ]
    if keys and loss:
        lines.append(f"It shows at step {loss[0].number}: {in_the_loss}.")
    causes, rows = divergence.causes(), []
    for kind, lost, reason, number in causes:
        difference = ""
        if lost and lost[0] in resume.lost:
            difference = state_differs(lost, resume.starts, ranks, " at the resume")
            difference += _how(lost[0], resume)
            rows += _rows(lost, resume.number, ranks, "at the resume")
        elif lost:
            difference = state_differs(lost, (step.end, divergence.right.end), ranks)
            rows += _rows(lost, step.number, ranks, "after the step")
        why = REASONS[reason].format(difference=difference, step=number, first=resume.number)
        words = [kind and f"Not restored: {kind}.", why != f"{first}." and _sentence(why)]
        lines.append(" ".join(str(word) for word in words if word))
    kinds = tuple(str(each.kind) for each in causes if each.kind)
    return verdict(FAIL, *lines, lost=kinds, differences=tuple(rows))


def _how(key: Key, resume: Comparison) -> str:
    """Say more of a whole tensor that differs, if more is known."""
    if resume.matching and (apart := resume.matching.apart.get(key)):
        run, (one, other) = "resumed run" if apart.is_resumed else "run that saved", apart.ranks
        return f". The replicas of {key} differ in the {run}, on ranks {one} and {other}"
    if resume.matching and key in resume.matching.reordered:
        return f". {key} has the right values in another order"
    return ""


def _state(keys: Sequence[Key], resume: Comparison) -> Described:
    (step, right), first, ranks = resume.final, keys[0], len(resume.reference.ranks)
    since = " at the resume, and still" if first in resume.lost else ""
    when = f"{since} at step {step.number}" if first.is_tensor else ""
    text = state_differs(keys, (step.end, right.end), ranks, when)
    if first in resume.lost and not (resume.lines_up and first in step.end):
        text = state_differs(keys, resume.starts, ranks, " at the resume")
    if first.kind is Kind.EXTRA:
        text = f"{first} differs after step {resume.number}, by more than rounding"
    elif first in resume.drawn:
        text += ", which the training draws from"
    return text, first.path, _rows(keys, step.number, ranks, "after the step")


def _saved(found: Sequence[Compared], _: Comparison) -> Described:
    step, path, name, form, kind, _differs = found[0]
    names = abridged([*dict.fromkeys(each.name for each in found if each.step == step)])
    text = "a saved generator differs ({where})" if kind is Kind.RNG else SAVED[form]
    text = text.format(where=f"{names} in {path}, saved after step {step}")
    rows = [Difference(f"{kind}: {e.name}", e.step, math.inf, 0, f"in {e.path}") for e in found]
    return text, sort_of(path) if form is Form.BYTES else name, rows


def _lone_file(found: Sequence[LoneFile], _: Comparison) -> Described:
    first = found[0]
    rows = [Difference(f"extra: {e.path}", e.step, math.inf, 0, "in one run only") for e in found]
    text = LONE[first.how].format(**first._asdict())
    text += ", as when a best score is not saved" if first.is_certain else ""
    return text, sort_of(first.path), rows


def _rows(keys: Sequence[Key], step: int, ranks: int, when: str) -> list[Difference]:
    """Fingerprints show that state differs, and not by how much."""
    names = (f"{key.kind}: {named(key, ranks)}" for key in keys[:MOST_ROWS])
    return [Difference(name, step, math.inf, 0, when) for name in names]


def _sentence(text: str) -> str:
    """A name of the user's keeps its case."""
    word, space, rest = text.partition(" ")
    return word.capitalize() + space + rest if word in ("the", "only") else text
