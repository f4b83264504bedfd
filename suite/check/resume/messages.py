"""Words the facts of a resume, under the rule that each has met."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sameloss.common.referee.bounds import MULTIPLE
from sameloss.common.state.keys import Key, Kind
from sameloss.common.wording import abridged
from sameloss.suite.check import messages
from sameloss.suite.check.messages import Messages, loss_differs, named, span, state_differs
from sameloss.suite.check.recording import Form, Recording, checkpoints, sort_of
from sameloss.suite.check.repeatability import NOISE_LIMIT
from sameloss.suite.check.resume.causes import Divergence
from sameloss.suite.check.resume.facts import Facts, StateFacts
from sameloss.suite.check.resume.rules import Rule
from sameloss.suite.check.resume.saved import Compared
from sameloss.suite.check.resume.written import LoneFile
from sameloss.suite.check.verdict import Finding, Outcome
from sameloss.suite.results import Difference

MOST_ROWS = 50  # of each kind, in the report's table of what differs
SAFE_SAVES = (
    "Write each checkpoint under a name that a restart does not look for, rename it when it is "
    "whole, and only then delete the one before."
)
MESSAGES: Messages = messages.MESSAGES | {
    "nothing_follows": lambda stop, **_: (
        f"Nothing follows step {stop} to compare. Choose an earlier --stop-at."
    ),
    "counts_anew": lambda run, alike, **_: (
        f"After the stop, what the command calls step {run.numbers[0]} has the loss of step "
        f"{alike}.\nGive the probe a step that counts on across resumes."
    ),
    "starts_over": lambda stop, reference, before, run: (
        f"Killed at step {stop}, the command started over at step {run.numbers[0]} instead of "
        f"resuming.\nIf it had not saved yet, try a later stop, such as --stop-at "
        f"{_later_stop(reference, stop)}. It must save to {{dir}}, and load what it finds there."
        + (f" It had written {before.saves[-1].paths[0]}." if before.saves else "")
    ),
    "other_ranks": lambda reference, run, **_: (
        f"Ranks {reference.ranks} made steps before the stop, and {run.ranks} after it. For "
        "another world size, use --resume-with."
    ),
    "no_checkpoint_left": lambda **_: (
        "The restart started over: it went on from no earlier checkpoint."
    ),
    "restart_fails": lambda error: str(error),
    "no_step": lambda stop, reference, **_: (
        f"Started again after step {stop}, the command made no step. The uninterrupted run goes "
        f"on to step {reference.numbers[-1]}."
    ),
    "skips_steps": lambda stop, run, **_: (
        f"The resumed run goes on at step {run.numbers[0]}, although it was killed at step "
        f"{stop}.\nNot restored: data. It skips steps that no checkpoint can hold."
    ),
    "place_lost": lambda run, **_: (
        f"The resumed run starts again at step {run.numbers[0]}, with another loss than a fresh "
        "run's.\nNot restored: data. It loaded something, but not its place in the training."
    ),
    "rounding_grows": lambda bound, last: (
        f"The state is identical at the resume, and rounding follows. It grows past its bound of "
        f"{bound:.2g} after step {last}, so later steps cannot be compared.\nPass --steps {last}, "
        f"or --rtol {max(NOISE_LIMIT, MULTIPLE * bound):.2g}."
    ),
    "other_steps": lambda number, is_missing: (
        f"The resumed run {'does not make' if is_missing else 'makes'} step {number}, and the "
        f"uninterrupted one {'does' if is_missing else 'does not'}."
    ),
    "one_step": lambda run: (
        f"Only {span(run.numbers)} could be compared after a resume, and lost optimizer state "
        "shows a step later.\nLeave two steps or more after each --stop-at."
    ),
    "other_layout": lambda run: (
        f"The losses are the same in {span(run.numbers)}, but no tensor was compared: the two "
        "commands have other ranks or shapes. Lost moments or a lost average can leave the losses "
        "as they are.\nCheck a resume in the same layout too. To accept a verdict on the losses "
        "alone, pass --losses-only."
    ),
    "no_kill": lambda last, stop: (
        f"It resumes, but no kill could be made in a save. Up to step {last}, no process of this "
        f"machine saved to {{dir}} after step {stop - 1} and then made another step.\nSave more "
        "often, choose an earlier --stop-at, or raise --steps."
    ),
    "passed_over": lambda used, newer: (
        f"It resumed from an older checkpoint, that of step {used.step}. A newer one was passed "
        f"over: {newer.paths[0]}, saved after step {newer.step}."
    ),
    "same_checkpoint": lambda: "Two resumes began at the same step: put a save between the stops.",
    "nothing_on_signal": lambda signal: f"It saved nothing on {signal}.",
}
LOST_PLACE = ("skips_steps", "place_lost")
REASONS = {
    "": "{difference}.",
    "drawn": "{difference}, and the training drew from it.",
    "drew_the_batch": "{difference}, and the batch of step {step} was drawn with it.",
    "same_batch": "The first loss differs on the same batch and random state.",
    "wrong_step": "What it calls step {first} starts with the state of step {step}: it goes on "
    "from the wrong step.",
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
    Form.RECORD: "a saved log or time differs ({where})",
    Form.BYTES: "a file that sameloss cannot read differs ({where})",
}
LONE = {
    "extra": "only the resumed run writes {path} after step {step}",
    "missing": "only the uninterrupted run writes {path} after step {step}",
    "deleted": "the resumed run deletes {path}, which the uninterrupted one keeps",
}


class Worded(NamedTuple):
    lines: list[str]
    lost: list[Kind] = []
    rows: list[Difference] = []


class _Item(NamedTuple):
    """Some facts of one kind of state, in words."""

    kind: Kind
    text: str
    pattern: str  # for --ignore
    rows: list[Difference]


def worded(rule: Rule, found: Sequence[Any], facts: Facts) -> Worded:
    """Word the facts that have met a rule."""
    if rule.name == "diverges":
        return _divergence(**found[0].values)
    if rule.of is Finding:
        lost = [Kind.DATA] if rule.name in LOST_PLACE else []
        return Worded([messages.said(found[0], MESSAGES)], lost)
    describe: Any = {StateFacts: _state, Compared: _saved, LoneFile: _lone_file}[rule.of]
    items: list[_Item] = describe(found, facts)
    rows, last = [row for item in items for row in item.rows], facts.pairs[-1][-1][0].number
    if rule.outcome is Outcome.PASS:
        return Worded([f"Without effect up to step {last}: {item.text}." for item in items])
    if rule.outcome is Outcome.CANNOT_TELL:
        doubt = (
            f"The training is the same up to step {last}, but {items[0].text}. That may tell later."
        )
        advice = (
            "Restore it, or use --thorough or raise --steps until it takes effect. If it is no "
            f"state, leave it out with --ignore {shlex.quote(items[0].pattern)}."
        )
        return Worded([doubt, advice], [], rows)
    heading = (
        f"Resumed at step {facts.resumes[0].number}, the run has the losses of the uninterrupted "
        "one, but not all its state."
    )
    causes = [f"Not restored: {item.kind}. {_sentence(item.text)}." for item in items]
    advice = f"If it is no state, leave it out with --ignore {shlex.quote(items[0].pattern)}."
    causes += [advice] if items[0].kind is Kind.EXTRA else []
    return Worded([heading, *causes], [item.kind for item in items], rows)


def covered(facts: Facts, kills: int, thorough: bool) -> list[str]:
    """Say what a pass rests on: what was compared, and what the runs never reached."""
    resumes, more = facts.resumes, "--steps" if thorough else "--thorough"
    epochs = [n for r in resumes for n in r.reference.epochs if r.number < n <= r.run.numbers[-1]]
    tensors = [each for each in facts.saved if each.saved.form in (Form.TENSOR, Form.BYTES)]
    later = [step for each in resumes for step in checkpoints(each.run.saves)]
    in_a_row = len({each.number for each in resumes})
    crossed, missed = [], []
    if epochs:
        crossed.append(f"an epoch's end (before step {epochs[0]})")
    else:
        missed.append(f"an epoch's end that a DataLoader shows ({more})")
    if tensors:
        crossed.append(f"a later save (step {tensors[0].step}; tensors compared: {len(tensors)})")
    elif later:
        missed.append(f"the tensors of the save after step {later[0]}")
    else:
        missed.append(f"a later save ({more})")
    if kills:
        crossed.append(f"a kill during a save (points tried: {kills})")
    else:
        missed.append("a kill during a save (--kill-during-save)")
    crossed += [f"{in_a_row} resumes in a row"] if in_a_row > 1 else []
    rounding = "Nothing was lost: the state is identical at the resume, and rounding follows."
    lines = [rounding if facts.only_rounding else "", _compared(facts)]
    lines += [
        f"{t}: {', '.join(p)}." for t, p in (("Covered", crossed), ("Not covered", missed)) if p
    ]
    return list(filter(None, lines))


def _compared(facts: Facts) -> str:
    resume, after = facts.resumes[0], facts.pairs[0][0][0].end
    keys = {*after, *(key for key in resume.starts[0] if not resume.is_unseeded(key))}
    present = {key.kind for key in keys} | ({Kind.GRADIENTS} if resume.saw_start else set())
    if not resume.has_tensors:
        counters = ", ".join(
            k for k in (Kind.OPTIMIZER, Kind.SCHEDULER, Kind.SCALER) if k in present
        )
        what = f" and the counters of the {counters}" if counters else ""
        return f"Compared: only the losses{what}. No tensor was compared."
    tensors = Counter(key.kind for key in keys if key.is_tensor)
    names = [f"{k} ({tensors[k]})" if tensors[k] else str(k) for k in Kind if k in present]
    when = "after each step"
    if resume.saw_start:
        when = f"at the resume and {when}" if facts.bound.is_exact else "at the resume"
    unseen = ", ".join(k for k in (Kind.DATA, Kind.PARAMETERS, Kind.OPTIMIZER) if k not in present)
    return (
        f"Compared {when}: {', '.join(names or ['the loss'])}.{unseen and f' Not seen: {unseen}.'}"
    )


def _divergence(
    divergence: Divergence, keys: list[Key], states: Any, loss: Any, bound: Any
) -> Worded:
    resume, step = divergence.resume, divergence.step
    ranks = len(resume.reference.ranks)
    first = state_differs(keys, states, ranks) if keys else loss_differs(loss, bound)
    lines = [
        f"Resumed at step {resume.number}, the run leaves the uninterrupted one at step "
        f"{step.number}: {first}."
    ]
    if keys and loss:
        lines.append(f"It shows at step {loss[0].number}: {loss_differs(loss, bound)}.")
    causes, rows = divergence.causes(), []
    for kind, lost, reason, number in causes:
        difference = ""
        if lost and lost[0] in resume.lost:
            difference = state_differs(lost, resume.starts, ranks, " at the resume")
            rows += _rows(lost, resume.number, ranks, "at the resume")
        elif lost:
            difference = state_differs(lost, (step.end, divergence.right.end), ranks)
            rows += _rows(lost, step.number, ranks, "after the step")
        why = REASONS[reason].format(difference=difference, step=number, first=resume.number)
        words = [kind and f"Not restored: {kind}.", why != f"{first}." and _sentence(why)]
        lines.append(" ".join(str(word) for word in words if word))
    return Worded(lines, [each.kind for each in causes if each.kind], rows)


def _state(found: Sequence[StateFacts], facts: Facts) -> list[_Item]:
    (step, right), resume, items = facts.pairs[-1][-1], facts.resumes[-1], []
    ranks = len(resume.reference.ranks)
    for kind in dict.fromkeys(each.key.kind for each in found):
        first, *_ = same = [each for each in found if each.key.kind is kind]
        keys = [each.key for each in same]
        since = " at the resume, and still" if first.at_resume else ""
        when = f"{since} at step {step.number}" if first.key.is_tensor else ""
        text = state_differs(keys, (step.end, right.end), ranks, when)
        if first.is_unseeded and kind is not Kind.EXTRA:
            text = f"{named(first.key, ranks)} has no seed and was not restored"
        elif first.is_drawn:
            text += ", which the training draws from"
        elif kind is Kind.EXTRA:
            text = f"{first.key} differs after step {resume.number}, by more than rounding"
        items.append(
            _Item(kind, text, first.key.path, _rows(keys, step.number, ranks, "after the step"))
        )
    return items


def _saved(found: Sequence[Compared], _: Facts) -> list[_Item]:
    items = []
    for kind in dict.fromkeys(each.saved.kind for each in found):
        same = [each for each in found if each.saved.kind is kind]
        first = same[0]
        names = abridged([*dict.fromkeys(each.name for each in same if each.step == first.step)])
        where = f"{names} in {first.path}, saved after step {first.step}"
        text = (
            f"a saved generator differs ({where})"
            if kind is Kind.RNG
            else SAVED[first.saved.form].format(where=where)
        )
        rows = [Difference(f"{kind}: {e.name}", e.step, math.inf, 0, f"in {e.path}") for e in same]
        pattern = sort_of(first.path) if first.saved.form is Form.BYTES else first.name
        items.append(_Item(kind, text, pattern, rows[:MOST_ROWS]))
    return items


def _lone_file(found: Sequence[LoneFile], _: Facts) -> list[_Item]:
    first = found[0]
    rows = [Difference(f"extra: {e.path}", e.step, math.inf, 0, "in one run only") for e in found]
    text = LONE[first.how].format(**first._asdict())
    text += ", as when a best score is not saved" if first.is_certain else ""
    return [_Item(Kind.EXTRA, text, sort_of(first.path), rows[:MOST_ROWS])]


def _rows(keys: Sequence[Key], step: int, ranks: int, when: str) -> list[Difference]:
    """Fingerprints show that state differs, and not by how much."""
    shown = keys[:MOST_ROWS]
    return [
        Difference(f"{key.kind}: {named(key, ranks)}", step, math.inf, 0, when) for key in shown
    ]


def _sentence(text: str) -> str:
    """A name of the user's keeps its case."""
    word, space, rest = text.partition(" ")
    return word.capitalize() + space + rest if word in ("the", "only") else text


def _later_stop(reference: Recording, stop: int) -> int:
    later = next((step + 2 for step in checkpoints(reference.saves) if step >= stop), None)
    return later or max(2 * stop, stop + 5)
