"""The setup, reports and summary that `run`, `reshard` and `selftest` share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import sameloss
from sameloss.common.spec.phase import Phase
from sameloss.common.spec.scenario import Case
from sameloss.suite.cli.drivers import visible_gpus
from sameloss.suite.launch import signals
from sameloss.suite.launch.pool import Archived
from sameloss.suite.report import outputs
from sameloss.suite.report.ownership import PAGE
from sameloss.suite.report.streams import complain
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import Run
from sameloss.suite.run.runner import Runner, failed_skip
from sameloss.suite.settings import Settings


@signals.held()
def execute_cases(
    run: Run,
    settings: Settings,
    cases: Sequence[Case],
    work: Callable[[Runner, Terminal], None],
    sum_up: Callable[[Terminal, Run], None] = Terminal.sum_up,
    keep_all: bool = False,
    all_frameworks: bool = False,
    unlisted: Sequence[str] = (),
    frameworks: Sequence[str] = (),
    archived: Mapping[Phase, Archived] | None = None,
) -> int:
    """Call `work`, write the reports however it ends, and return the exit status.

    `work` must add a result to `run` for each id in `run.unfinished`. `unlisted` has the ids of any
    other cases that it runs, and `frameworks` those that it needs besides the cases' own.
    """
    needed = dict.fromkeys([*frameworks, *(name for case in cases for name in case.packages)])
    hint = runner = None
    run.environment = {"sameloss": sameloss.__version__}
    with outputs.claimed(settings.out, run, [*run.unfinished, *unlisted]) as out:
        outputs.begin(run, out)
        try:
            with (
                Runner(settings, needed, out, keep_all, archived) as runner,
                Terminal(len(cases)) as terminal,
                suppress(KeyboardInterrupt),
                signals.allowed(),
            ):
                runner.require_what_was_asked_for(all_frameworks)
                run.environment = runner.environment()
                terminal.say(", ".join(f"{key} {value}" for key, value in run.environment.items()))
                hint = runner.sharing_hint(cases)
                work(runner, terminal)
        finally:
            _settle(run, settings)
            if runner:
                runner.account_for(run)
            unwritten = outputs.finish(run, out)
    sum_up(terminal, run)
    on_devices = set(run.environment["device"].split(", ")) - {"cpu", "none"}
    if hint:
        terminal.say(hint, "yellow")
    elif not on_devices and settings.device != "cpu" and visible_gpus():
        terminal.say(
            "Warning: GPUs are visible, but no case used one. Try `sameloss doctor`.", "yellow"
        )
    terminal.say(f"Took {run.seconds:.0f} s." + ("" if unwritten else f" Report: {out / PAGE}"))
    troubles = list(filter(None, [runner.artifact_error, unwritten]))
    for trouble in troubles:
        complain(trouble)
    terminal.close_with(run)
    return run.exit_status or (2 if troubles else 0)


def _settle(run: Run, settings: Settings) -> None:
    """Put the results in the order of their ids, and leave as unfinished those without one."""
    done = {result.id: result for result in run.results}
    run.results = [done[name] for name in run.unfinished if name in done]
    run.unfinished = [name for name in run.unfinished if name not in done]
    if settings.fail_on_skip:  # for skips from outside the runner, such as an unplanted fault
        run.results = [failed_skip(r) if r.status == "skip" else r for r in run.results]
