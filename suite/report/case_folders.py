"""The folder of a case's files: a subfolder for each phase, and a list of what they hold.

Whatever else is beside those subfolders is the user's, and stays.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sameloss.common.drafts import write_whole
from sameloss.common.errors import require
from sameloss.suite.report.ownership import is_real_folder

LISTING = ".sameloss-files.json"
DIRS = "dirs"  # where `check` has its command save
_PHASE = re.compile(
    r"[0-9]+-([a-z]+-[0-9]+_[0-9]+_[0-9]+(_(ep[0-9]+|cp[0-9]+|sp))*(-.+)?"
    r"|the-referee|uninterrupted|repeated|interrupted|(resumed|killed|restarted)(-[0-9]+)?(-again)?|other-command"
    r"|first-run|recorded|new-run|(original|port|perturbed)(-[a-z-]+(-[0-9]+)?)?"
    r"|surveyed|nudged|shaken)"  # these three are of older releases
)


def foreign_file(folder: Path) -> Path | None:
    """Find a file that sameloss did not write, and that rewriting the folder would destroy."""
    if not is_real_folder(folder):
        return folder if os.path.lexists(folder) else None
    parts, listing = _parts(folder), folder / LISTING
    if odd := [part for part in parts if not is_real_folder(part)]:
        return odd[0]
    if not os.path.lexists(listing):  # version 0.1.0 wrote it, or a run that was killed
        return parts[0] if parts == [folder / DIRS] else None
    try:
        listed = set(json.loads(listing.read_bytes())["files"])
    except (OSError, ValueError, TypeError, KeyError):
        return listing
    return next((folder / name for name in _names(folder) if name not in listed), None)


def clear(folder: Path) -> None:
    """Remove what sameloss put there."""
    foreign = foreign_file(folder)
    require(not foreign, f"sameloss did not write {foreign}: move it, or choose another --out")
    if folder.exists():
        for part in _parts(folder):
            shutil.rmtree(part, ignore_errors=True)
        require(not _parts(folder), f"cannot clear {folder}: remove it, or choose another --out")
        (folder / LISTING).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def record(folder: Path) -> None:
    """List the files that are there now, so that one that is added later counts as the user's."""
    if folder.exists():
        write_whole({folder / LISTING: json.dumps({"files": sorted(_names(folder))}).encode()})


def _parts(folder: Path) -> list[Path]:
    """List the subfolders that sameloss made. `DIRS` comes first, because it would look like the
    user's if an interrupted removal left only that one."""
    dirs = DIRS if folder.name.startswith("check.") else None
    own = (path for path in folder.iterdir() if path.name == dirs or _PHASE.fullmatch(path.name))
    return sorted(own, reverse=True)


def _names(folder: Path) -> Iterator[str]:
    for part in _parts(folder):
        for parent, folders, files in os.walk(part):
            yield from (os.path.relpath(Path(parent, name), folder) for name in files + folders)
