"""Says what the pass of a resume rests on, and what limits the comparison."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sameloss.common.state.keys import Kind
from sameloss.common.wording import abridged
from sameloss.suite.check.messages import agreement, said
from sameloss.suite.check.recording import Form, checkpoints
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.facts import Facts
from sameloss.suite.check.resume.messages import MESSAGES
from sameloss.suite.results import Gaps


def covered(chain: Sequence[Facts], gaps: Sequence[Gaps], kills: int, thorough: bool) -> list[str]:
    """Say what was compared, and what the runs never reached."""
    resumes = [facts.resume for facts in chain if facts.resume]
    more = "--steps" if thorough else "--thorough"
    epochs = [n for r in resumes for n in r.reference.epochs if r.number < n <= r.run.numbers[-1]]
    tensors = [e for facts in chain for e in facts.saved if e.form in (Form.TENSOR, Form.BYTES)]
    later = [step for each in resumes for step in checkpoints(each.run.saves)]
    in_a_row = len({each.number for each in resumes})
    crossed, missed = [], []
    if epochs:
        crossed.append(f"an epoch's end (before step {epochs[0]})")
    else:
        missed.append(f"an epoch's end that a DataLoader shows ({more})")
    if tensors:
        count = sum(each.step == tensors[0].step for each in tensors)
        crossed.append(f"a later save (step {tensors[0].step}; tensors compared: {count})")
    elif later:
        missed.append(f"the tensors of the save after step {later[0]}")
    else:
        missed.append(f"a later save ({more})")
    if kills:
        crossed.append(f"a kill during a save (points tried: {kills})")
    else:
        missed.append("a kill during a save (--kill-during-save)")
    crossed += [f"{in_a_row} resumes in a row"] if in_a_row > 1 else []
    lines = [agreement(gaps)] if gaps else []
    if any(each.saw_start and not each.bound.is_exact for each in resumes):
        follows = "noise" if any(each.noise.is_noisy for each in resumes) else "rounding"
        then = f", and {follows} follows" if gaps else ""
        lines.append(f"Nothing was lost: the state is identical at the resume{then}.")
    lines.append(_compared(resumes[0]))
    titled = (("Covered", crossed), ("Not covered", missed))
    return lines + [f"{title}: {', '.join(parts)}." for title, parts in titled if parts]


def limits(resume: Comparison) -> Iterator[str]:
    """Say which bound the later steps had, and what was compared less strictly."""
    yield from (said(each, MESSAGES) for each in (resume.bound.origin, resume.bound.ending) if each)
    if resume.scale != 1:
        yield (
            f"The resumed run's losses count {resume.scale} times, since the two layouts share the "
            "loss among ranks and micro-batches differently."
        )
    if resume.matching:
        in_any_order = {*resume.matching.unordered, *resume.matching.reordered} - {*resume.lost}
        if names := sorted(map(str, in_any_order)):
            yield (
                f"Compared as values in any order, since nothing places their shards in both "
                f"layouts: {abridged(names, 2)}."
            )


def _compared(resume: Comparison) -> str:
    keys = {*resume.pairs[0][0].end, *resume.starts[0]}
    present = {key.kind for key in keys}
    present |= {Kind.GRADIENTS} if resume.saw_start and resume.lines_up else set()
    if not (resume.lines_up or resume.matching):
        counted = (Kind.OPTIMIZER, Kind.SCHEDULER, Kind.SCALER)
        counters = ", ".join(kind for kind in counted if kind in present)
        what = f" and the counters of the {counters}" if counters else ""
        return f"Compared: only the losses{what}. No tensor was compared."
    tensors = Counter(key.kind for key in keys if key.is_tensor)
    names = [f"{k} ({tensors[k]})" if tensors[k] else str(k) for k in Kind if k in present]
    when = "after each step"
    if resume.matching:
        when = "at the resume, as whole tensors"
    elif resume.saw_start:
        when = f"at the resume and {when}" if resume.bound.is_exact else "at the resume"
    unseen = ", ".join(k for k in (Kind.DATA, Kind.PARAMETERS, Kind.OPTIMIZER) if k not in present)
    ending = f" Not seen: {unseen}." if unseen else ""
    return f"Compared {when}: {', '.join(names or ['the loss'])}.{ending}"
