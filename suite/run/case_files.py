"""Importing the files in which users write scenarios of their own."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import BuildError, UsageError, require
from sameloss.common.spec.scenario import Case
from sameloss.suite.report.shell import command_line
from sameloss.suite.report.text import one_line


def load(paths: Sequence[Path]) -> list[Case]:
    files = {path.expanduser().resolve(): path for path in paths}
    return [case for file, path in files.items() for case in _cases_in(file, path)]


def _cases_in(file: Path, given: Path) -> list[Case]:
    require(file.is_file(), f"{given} is {'no file' if file.exists() else 'not there'}")
    require(
        file.suffix == ".py" and "." not in file.stem and ":" not in file.stem,
        f"{given} cannot be imported: its name must end in .py, and have no other dot or colon",
    )
    module = _imported(file, given)
    classes = dict.fromkeys(each for each in vars(module).values() if isinstance(each, type))
    found = [vars(each).get("cases") for each in classes if each.__module__ == file.stem]
    cases = [c for each in found if isinstance(each, dict) for c in each.values()]
    cases = [case for case in cases if isinstance(case, Case)]
    require(cases, f"{given} has no case: subclass ScenarioTest, and set framework and scenarios")
    return [
        replace(case, repeat=command_line(["sameloss", "run", str(given), "-k", f"*{case.id}"]))
        for case in cases
    ]


def _imported(file: Path, given: Path) -> object:
    """Import it by name, as its ranks will. Like a script, it sees the modules beside it."""
    importlib.invalidate_caches()
    library = _origin(file.stem)  # one in the working folder is no library, and may be hidden
    sys.path.insert(0, str(file.parent))
    for other in (
        library if library and library.parent != Path.cwd() else None,
        _origin(file.stem),
    ):
        require(
            other in (None, file), f"{given} has the name of another module, {other}: rename it"
        )
    try:
        return importlib.import_module(file.stem)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        if isinstance(error, UsageError):
            raise UsageError(f"{given}:{lines[-1]}: {error}") from None
        if isinstance(error, SyntaxError) and not lines:
            raise UsageError(f"{given}:{error.lineno or 1}: SyntaxError: {error.msg}") from None
        where = f"{given}:{lines[-1]}" if lines else given
        is_its_own = frames[-1].filename == str(file) and not isinstance(error, ImportError)
        kind = UsageError if is_its_own else BuildError
        raise kind(one_line(f"{where}: {type(error).__name__}: {error}")) from None


def _origin(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).resolve() if spec and spec.origin else None
