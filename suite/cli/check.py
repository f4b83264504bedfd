"""`sameloss check` tells whether the user's own trainer resumes exactly."""

import argparse
import math
import platform
import shlex
import shutil
import textwrap
from pathlib import Path

import sameloss
from sameloss.common.errors import UsageError, require
from sameloss.suite.check.runs import Command, Request, Runs
from sameloss.suite.launch import signals
from sameloss.suite.report import outputs
from sameloss.suite.report.ownership import PAGE
from sameloss.suite.report.streams import complain
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import Run

DEFAULT_STOP, STEPS_PAST_STOP, DEFAULT_TIMEOUT = 6, 5, 600.0
MAX_STEP = 10**9
# The heading, style and exit status for each verdict. Any other status means the command failed.
VERDICTS = {
    "pass": ("PASS", "bold green", 0),
    "fail": ("FAIL", "bold red", 1),
    "skip": ("CANNOT TELL", "bold yellow", 3),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.epilog = (
        "COMMAND calls probe.step after each update, saves to {dir} ($SAMELOSS_DIR) and "
        "resumes from what it finds there. Exit status: 0 the same, 1 it differs, 2 bad usage or "
        "the command failed, 3 cannot tell."
    )
    add = parser.add_argument
    add("--stop-at", type=int, action="append", default=[], metavar="N",
        help=f"kill it at step N; may be repeated (default: {DEFAULT_STOP})")  # fmt: skip
    add("--steps", type=int, metavar="N",
        help=f"end every run at step N (default: the last stop + {STEPS_PAST_STOP})")  # fmt: skip
    add("--resume-with", metavar="'COMMAND'", help="resume under this command instead")
    add("--against", metavar="'COMMAND'", help="compare with this trainer, and stop neither")
    add("--rtol", type=float, metavar="R", help="let each loss differ by R times its size")
    add("--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS",
        help=f"for each start of the command (default: {DEFAULT_TIMEOUT:g})")  # fmt: skip
    add("--out", type=Path, metavar="DIR", help="where the results go (default: results)")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="your trainer")


@signals.held()
def main(arguments: argparse.Namespace) -> int:
    request, terminal = _request(arguments), Terminal(0)
    environment = {"sameloss": sameloss.__version__, "python": platform.python_version()}
    run = Run(environment | {"command": shlex.join(request.command)}, unfinished=[request.id])
    with outputs.claimed(arguments.out, run, [request.id]) as out:
        outputs.begin(run, out)
        try:
            result = Runs(request, out, terminal.say).result()
            run.results, run.unfinished, run.seconds = [result], [], result.seconds
        finally:
            if unwritten := outputs.finish(run, out):
                complain(unwritten)
    if result.status not in VERDICTS:
        complain(f"{result.message}\nLogs: {result.folder}")
        return 2
    heading, style, status = VERDICTS[result.status]
    terminal.say(f"\n{heading}", style)
    report = "" if unwritten else f"\n{'Report:':<14}{out / PAGE}"
    terminal.say(textwrap.indent(result.explanation + report, "  "))
    return status or 2 * bool(unwritten)


def _request(arguments: argparse.Namespace) -> Request:
    words = arguments.command[arguments.command[:1] == ["--"] :]
    require(words, "give the command after --, as in: sameloss check -- python train.py {dir}")
    if arguments.against is not None:
        require(
            not arguments.stop_at and arguments.resume_with is None,
            "--against stops neither command, so it takes no --stop-at or --resume-with",
        )
    stops = sorted(set(arguments.stop_at or [DEFAULT_STOP]))
    require(0 <= stops[0] <= stops[-1] <= MAX_STEP, f"--stop-at must be from 0 to {MAX_STEP}")
    steps = stops[-1] + STEPS_PAST_STOP if arguments.steps is None else arguments.steps
    if arguments.against is not None:
        stops = []
    least = max(stops, default=0) + 1
    require(steps >= least, f"--steps must be {least} or more, to leave something to compare")
    require(0 < arguments.timeout < math.inf, "--timeout must be a number of seconds above 0")
    require(arguments.rtol is None or 0 <= arguments.rtol < 1, "--rtol must be from 0 to below 1")
    return Request(
        _runnable(words),
        tuple(stops),
        steps,
        arguments.timeout,
        arguments.rtol,
        _split("--resume-with", arguments.resume_with),
        _split("--against", arguments.against),
    )


def _split(option: str, text: str | None) -> Command:
    if text is None:
        return ()
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"cannot read the command of {option}: {str(error).lower()}") from None
    require(words, f"{option} needs a command")
    return _runnable(words)


def _runnable(words: list[str]) -> Command:
    hint = ""
    if "=" in words[0] or " " in words[0]:
        hint = ": no shell reads the command, so use `env NAME=VALUE ...` or `sh -c '...'`"
    require(shutil.which(words[0]), f"cannot find a program {words[0]!r} to run{hint}")
    return tuple(words)
