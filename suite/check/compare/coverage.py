"""Words a pass: how close the runs are, what was compared, and what was never reached."""

from collections import Counter

from sameloss.common.recording.state import kind_of
from sameloss.suite.check.compare.cause import FORWARD, UPDATE
from sameloss.suite.check.compare.resume import ResumeVerdict
from sameloss.suite.check.compare.tolerance import span
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.recording import checkpoints
from sameloss.suite.judge.verdict import Verdict


def agreement(verdict: Verdict) -> str:
    steps = " and ".join(span(gaps.steps) for gaps in verdict.gaps)
    if not verdict.closest:
        return f"The same, bit for bit, in {steps}."
    largest = max(max(gaps.gaps) for gaps in verdict.gaps)
    return f"The same within the bound in {steps}: the largest gap in a loss is {largest:.2g}."


def covered(verdict: ResumeVerdict, kills: int, thorough: bool) -> list[str]:
    lines = [agreement(verdict)]
    if verdict.only_rounding:
        lines.append(
            "Nothing was lost: the state is identical at the resume, and rounding follows."
        )
    lines.append(_compared(verdict))
    reference, resumes, saved = verdict.resumes[0].reference, verdict.resumes, verdict.saved
    epochs = [n for n in reference.epochs for r in resumes if r.number < n <= r.run.numbers[-1]]
    more = "--steps" if thorough else "--thorough"
    crossed, missed = [], []
    if epochs:
        crossed.append(f"an epoch's end (before step {epochs[0]})")
    else:
        missed.append(f"an epoch's end that a DataLoader shows ({more})")
    if saved.steps:
        crossed.append(f"a later save (step {saved.steps[0]}; tensors compared: {saved.tensors})")
    elif later := [step for each in resumes for step in checkpoints(each.run.saves)]:
        crossed.append(f"a later save (step {later[0]}; its files were not compared)")
    else:
        missed.append(f"a later save ({more})")
    if kills:
        crossed.append(f"a kill during a save (points tried: {kills})")
    else:
        missed.append("a kill during a save (--kill-during-save)")
    if (in_a_row := len({each.number for each in resumes})) > 1:
        crossed.append(f"{in_a_row} resumes in a row")
    lines += [f"Covered: {', '.join(crossed)}."] if crossed else []
    return lines + ([f"Not covered: {', '.join(missed)}."] if missed else [])


def _compared(verdict: ResumeVerdict) -> str:
    resumed, tolerance = verdict.resumes[0], verdict.tolerance
    after = resumed.pairs(tolerance)[0][0].fingerprints
    if not resumed.is_whole:
        kinds = {kind_of(key) for key in after}
        counters = [kind for kind in ("optimizer", "scheduler", "scaler") if kind in kinds]
        what = f" and the counters of the {', '.join(counters)}" if counters else ""
        return f"Compared: only the losses{what}. No tensor was compared."
    keys = {*after, *resumed.starts[0].fingerprints}
    tensors = Counter(kind_of(key) for key in keys if state_keys.is_tensor(key))
    present = {*map(kind_of, keys), *["gradients"] * resumed.saw_start}
    names = [
        f"{kind} ({tensors[kind]})" if tensors[kind] else kind
        for kind in (*FORWARD, *UPDATE)
        if kind in present
    ]
    when = "after each step"
    if resumed.saw_start:
        when = f"at the resume and {when}" if tolerance.tensors else "at the resume"
    unseen = [kind for kind in ("data", "parameters", "optimizer") if kind not in present]
    lacking = f" Not seen: {', '.join(unseen)}." if unseen else ""
    return f"Compared {when}: {', '.join(names or ['the loss'])}.{lacking}"
