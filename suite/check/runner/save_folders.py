"""The folder that each run gets as `{dir}`: a new one under `--out`, or the user's `--dir`."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sameloss.common.errors import UsageError, require
from sameloss.common.locking import locking
from sameloss.suite.check.runner.copying import Copy
from sameloss.suite.check.runner.guard.watching import made_files, note_made

RUN = "run"
KILLED = "killed"  # starts the names of folders of which only the last is kept, to save room
CLOCK_SLACK = 0.02  # a file's times come from a coarser clock


class Source(NamedTuple):
    """What a run finds in its `{dir}`: that of an earlier run."""

    label: str
    at_its_stop: bool = False  # or as that run left it


class Folders:
    """Gives each run its `{dir}`, and keeps what the run left there under the run's own name.

    A run that resumes gets the same path as the one that saved, since a checkpoint may hold it.
    """

    def __init__(self, root: Path, fixed: Path | None, is_guarded: bool) -> None:
        self.journal, self._is_guarded = root / "made.json", is_guarded
        self.root, self.fixed = root, fixed and fixed.absolute()
        self._began = time.time() - CLOCK_SLACK
        self._current: tuple[str, Path] | None = None  # a run's label, and its `{dir}`
        self._killed: list[Path] = []  # the folders of the last kill and its restart

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Hold the fixed folder for this block, and then leave it as it was found."""
        with ExitStack() as stack:
            if fixed := self.fixed:
                for new in reversed([p for p in (fixed, *fixed.parents) if not p.exists()]):
                    try:
                        new.mkdir()
                    except OSError as error:
                        raise UsageError(f"cannot make --dir {fixed}: {error.strerror}") from None
                    stack.callback(_remove_if_empty, new)
                is_ours = stack.enter_context(locking(fixed))
                require(is_ours, f"another check is using --dir {fixed}")
            stack.callback(self._put_away)
            yield

    def use(self, label: str, name: str, source: Source | None) -> Path:
        """Return the `{dir}` of a run. Its path depends on `name` alone."""
        self._put_away()
        if self.fixed and (left := sorted(self.fixed.iterdir())):
            raise UsageError(
                f"something other than the command has written {left[0]}, and --dir must be "
                "the check's alone. If that is a rank on another host, pass --no-guard"
            )
        if name.startswith(KILLED):
            while self._killed and not source:
                shutil.rmtree(self._killed.pop(), ignore_errors=True)
            self._killed.append(self._kept(Source(label)))
        home = self.fixed or self.root / RUN / slug(name)
        for folder in (self.root, home):  # the guard keeps its journal in the first
            folder.mkdir(parents=True, exist_ok=True)
        self._current = label, home
        if source:
            made = self._copy(self._kept(source), home, slug(label))
            note_made(self.journal, made if self.fixed else ())
        return home

    def keep_the_stop(self) -> None:
        """Copy the `{dir}` of the run that is under way."""
        assert self._current
        label, home = self._current
        target = self._kept(Source(label, at_its_stop=True))
        for old in (target, self._links(target.name)):  # if a probe has numbered the steps anew
            shutil.rmtree(old, ignore_errors=True)
        self._copy(home, target, target.name)

    def _kept(self, source: Source) -> Path:
        return self.root / f"{slug(source.label)}{'-at-the-stop' if source.at_its_stop else ''}"

    def _links(self, name: str) -> Path:
        return self.root / "linked" / name

    def _copy(self, source: Path, target: Path, name: str) -> list[Path]:
        assert self._current
        source.mkdir(parents=True, exist_ok=True)  # the trainer may have removed it
        (copy := Copy(self._current[1], self._links(name), self._began)).folder(source, target)
        return [Path(os.path.realpath(path.parent), path.name) for path in copy.made]

    def _put_away(self) -> None:
        """Move what the last run has in its `{dir}` to its own folder. Others' files stay."""
        if not self._current:
            return
        (label, home), self._current = self._current, None
        (target := self._kept(Source(label))).mkdir(parents=True, exist_ok=True)
        home.mkdir(parents=True, exist_ok=True)  # the trainer may have removed it
        is_shared = self.fixed and self._is_guarded
        made = set(made_files(self.journal)) if is_shared else set()
        for path in list(Path(os.path.realpath(home)).iterdir()):
            if not is_shared or made.issuperset(_files(path)):
                shutil.move(path, target / path.name)
        for folder in () if self.fixed else (home, home.parent):
            _remove_if_empty(folder)


def slug(label: str) -> str:
    """Turn a run's label into the name of a folder."""
    return label.replace(",", "").replace(" ", "-")


def require_usable(fixed: Path, out: Path, reserved: Iterable[str]) -> None:
    """Refuse a `--dir` that holds anything, or that meets the `reserved` names in `out`."""
    real, results = (Path(os.path.realpath(each)) for each in (fixed, out))
    require(not results.is_relative_to(real), f"--out {out} must lie outside --dir {fixed}")
    require(
        not any(real.is_relative_to(results / name) for name in reserved),
        f"--dir {fixed} is where the results go: choose another",
    )
    try:
        inside = sorted(os.listdir(fixed)) if os.path.lexists(fixed) else []
    except OSError as error:
        raise UsageError(f"cannot use --dir {fixed}: {error.strerror}") from None
    if inside:
        raise UsageError(
            f"--dir {fixed} must be new or empty, and it holds {inside[0]}: move that away, or "
            "give the trainer another folder"
        )


def _files(top: Path) -> Iterator[Path]:
    if top.is_symlink() or top.is_file():
        yield top
    elif top.is_dir():
        yield from (file for child in top.iterdir() for file in _files(child))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
