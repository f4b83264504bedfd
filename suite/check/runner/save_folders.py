"""The folder that each run gets as `{dir}`: a new one under `--out`, or the user's `--dir`."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sameloss.common.errors import UsageError, require
from sameloss.common.locking import locking
from sameloss.suite.check.runner.guard.watching import made_files

KILLED = "killed"  # starts the names of folders of which only the last is kept, to save room


class Folders:
    """Gives each run its `{dir}`. Runs that resume from one another share a name, and so a folder.

    A `fixed` folder serves one name at a time. What it held then moves to that name's folder.
    """

    def __init__(self, root: Path, fixed: Path | None, is_guarded: bool) -> None:
        self.journal, self._is_guarded = root / "made.json", is_guarded
        self.root, self.fixed = root, fixed and fixed.absolute()
        self._current: str | None = None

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
                stack.callback(self._empty_fixed)
            yield

    def use(self, name: str) -> Path:
        """Return the `{dir}` of a run."""
        if name != self._current:
            self._empty_fixed()
            if self.fixed and (left := sorted(self.fixed.iterdir())):
                raise UsageError(
                    f"something other than the command has written {left[0]}, and --dir must be "
                    "the check's alone. If that is a rank on another host, pass --no-guard"
                )
            if self._current and self._current.startswith(KILLED):
                shutil.rmtree(self.root / self._current, ignore_errors=True)
        (self.root / name).mkdir(parents=True, exist_ok=True)
        self._current = name
        return self.fixed or self.root / name

    def _empty_fixed(self) -> None:
        """Move what the last runs made in the fixed folder to their own. The rest stays."""
        if self.fixed and self._current:
            self.fixed.mkdir(parents=True, exist_ok=True)  # the trainer may have removed it
            made = set(made_files(self.journal))
            for path in list(Path(os.path.realpath(self.fixed)).iterdir()):
                if not self._is_guarded or made.issuperset(_files(path)):
                    shutil.move(path, self.root / self._current / path.name)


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
