"""`sameloss run`"""

import argparse
import shlex
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sameloss.suite import catalogue
from sameloss.suite.cli import options
from sameloss.suite.cli.doctor import visible_gpus
from sameloss.suite.report.outputs import PAGE, claimed, write_outputs
from sameloss.suite.report.results import Run
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.runner import Runner
from sameloss.suite.scenario import Case
from sameloss.suite.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_execution(parser)
    parser.add_argument(
        "--expectations", type=Path, metavar="FILE", help="your own list of known failures"
    )


def main(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments)
    return execute(options.selected_cases(arguments, settings), settings, arguments.shard)


def execute(
    cases: Sequence[Case],
    settings: Settings,
    shard: tuple[int, int] | None = None,
    keep_all: bool = False,
    asked: bool = False,
) -> int:
    """Run the cases with live progress, and write the results even if that is interrupted."""
    started, run = time.monotonic(), Run({}, shard=shard)
    if shard:
        run.selection, cases = [case.id for case in cases], catalogue.shard(cases, *shard)
    cases = [replace(case, repeat=case.repeat + _repeated_options(settings)) for case in cases]
    frameworks = dict.fromkeys(framework for case in cases for framework in case.frameworks)
    with claimed(settings.out) as out:
        with (
            Runner(settings, frameworks, out, keep_all) as runner,
            Terminal(len(cases)) as terminal,
        ):
            try:
                runner.require_what_was_asked_for(all_frameworks=asked)
                run.environment = runner.environment()
                terminal.say(", ".join(f"{key} {value}" for key, value in run.environment.items()))
                for result in runner.run(cases):
                    run.results.append(result)
                    terminal.show(result)
            except KeyboardInterrupt:
                for again in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(again, signal.SIG_IGN)
        done = {result.id: result for result in run.results}
        run.results = [done[case.id] for case in cases if case.id in done]
        run.unfinished = [case.id for case in cases if case.id not in done]
        for name in ("device", "transport"):
            used = {part for r in run.results for part in getattr(r, name).split(", ") if part}
            run.environment[name] = ", ".join(sorted(used)) or "none"
        run.seconds = round(time.monotonic() - started, 2)
        run.work_seconds = round(runner.cpu_seconds, 2)
        write_outputs(run, out)
    terminal.sum_up(run)
    if "gpu" not in run.environment["device"] and settings.device != "cpu" and visible_gpus():
        terminal.say(
            "Warning: GPUs are visible, but no case used one. Try `sameloss doctor`.", "yellow"
        )
    terminal.say(f"Took {run.seconds:.0f} s. Report: {out / PAGE}")
    terminal.close_with(run)
    return run.exit_status


def _repeated_options(settings: Settings) -> str:
    """The options that a case needs to go the same way again."""
    names = ("seed", "device", "launcher", "torch_python", "paddle_python")
    changed = (name for name in names if getattr(settings, name) != getattr(Settings, name))
    return "".join(
        f" --{name.replace('_', '-')} {shlex.quote(str(getattr(settings, name)))}"
        for name in changed
    )
