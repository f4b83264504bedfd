"""`sameloss record` saves an archive of checkpoints, for `sameloss replay`."""

import argparse
import os
import textwrap
from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import require
from sameloss.suite.archive import files, selection
from sameloss.suite.archive.entry import Entry
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.cli import options
from sameloss.suite.launch import signals
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.report.text import counted
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import word


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--framework", type=word, choices=FRAMEWORKS, help="default: both")
    options.add_devices(parser)
    options.add_interpreters(parser)


def main(arguments: argparse.Namespace) -> int:
    folder, settings = arguments.folder, options.settings_from(arguments)
    _require_free(folder)
    frameworks = [settings.framework] if settings.framework else FRAMEWORKS
    cases = {case.id: case for name in frameworks for case in selection.cases(name)}
    entries, failures = {}, 0
    with (
        signals.held(),
        Runner(replace(settings, expectations=None), frameworks, None, keep_all=True) as runner,
        Terminal(len(cases)) as terminal,
        signals.allowed(),
    ):
        runner.require_what_was_asked_for()
        runner.out = runner.scratch / "kept"
        for result in runner.run(cases.values()):
            terminal.show(result)
            if result.red:
                failures += 1
                terminal.say(textwrap.indent(result.message, "  "))
            elif result.status != "skip":
                require(not runner.artifact_error, runner.artifact_error)
                saver = cases[result.id].scenario.phases[0]
                version = runner.installations[str(saver.framework)].findings.version
                (kept,) = Path(result.folder).glob("1-*")
                entries[result.id] = Entry.of(result.id, version, result.device, saver, kept)
    require(entries or failures, "nothing was recorded: `sameloss doctor` says what can run here")
    if entries:
        _require_free(folder)
        with signals.held():
            folder.mkdir(parents=True, exist_ok=True)
            size = files.write(folder, [entries[name] for name in cases if name in entries])
        terminal.say(
            f"Recorded {counted(len(entries), 'checkpoint')} in {folder}: {size / 1e6:.1f} MB"
        )
    if failures:
        terminal.say(f"Left out {failures} that this build itself does not resume", "red")
    return int(bool(failures))


def _require_free(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    require(existing.is_dir(), f"{existing} is no folder")
    require(os.access(existing, os.W_OK), f"cannot write to {existing}")
    is_free = existing != folder or not any(folder.iterdir())
    require(is_free, f"{folder} is not empty, and an archive replaces nothing: choose a new folder")
