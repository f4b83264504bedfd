"""What `run`, `reshard` and `selftest` all do around their cases."""

import signal
from collections.abc import Callable, Sequence

from sameloss.suite.cli.drivers import visible_gpus
from sameloss.suite.report.outputs import PAGE, claimed, write_outputs
from sameloss.suite.report.results import Run
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.runner import Runner
from sameloss.suite.scenario import Case
from sameloss.suite.settings import Settings


def conduct(
    run: Run,
    settings: Settings,
    cases: Sequence[Case],
    work: Callable[[Runner, Terminal], None],
    sum_up: Callable[[Terminal, Run], None] = Terminal.sum_up,
    keep_all: bool = False,
    all_frameworks: bool = False,
) -> int:
    """`work` adds a result to `run` for each id in `run.unfinished`. They are written out even if
    it is interrupted. Returns the exit status."""
    frameworks = dict.fromkeys(framework for case in cases for framework in case.frameworks)
    hint = None
    with claimed(settings.out) as out:
        with (
            Runner(settings, frameworks, out, keep_all) as runner,
            Terminal(len(cases)) as terminal,
        ):
            try:
                runner.require_what_was_asked_for(all_frameworks)
                run.environment = runner.environment()
                terminal.say(", ".join(f"{key} {value}" for key, value in run.environment.items()))
                hint = runner.sharing_hint(cases)
                work(runner, terminal)
            except KeyboardInterrupt:
                for again in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(again, signal.SIG_IGN)
        done = {result.id: result for result in run.results}
        run.results = [done[name] for name in run.unfinished if name in done]
        run.unfinished = [name for name in run.unfinished if name not in done]
        runner.account_for(run)
        write_outputs(run, out)
    sum_up(terminal, run)
    on_devices = set(run.environment["device"].split(", ")) - {"cpu", "none"}
    if hint:
        terminal.say(hint, "yellow")
    elif not on_devices and settings.device != "cpu" and visible_gpus():
        terminal.say(
            "Warning: GPUs are visible, but no case used one. Try `sameloss doctor`.", "yellow"
        )
    terminal.say(f"Took {run.seconds:.0f} s. Report: {out / PAGE}")
    terminal.close_with(run)
    return run.exit_status
