"""The errors for a file that we do not read, though nothing says that it is damaged."""

from pathlib import Path

from sameloss.common.errors import CheckpointError


class RefusedError(CheckpointError):
    """A file is over a limit, or uses a part of its format that we do not read."""


class ForeignFormatError(RefusedError):
    """A file is of a format that we do not read at all, such as an export for inference."""


class UnsupportedError(ValueError):
    """A refusal where the file's name is not known. `reading` makes a RefusedError of it."""


def foreign_format(path: Path, name: str) -> ForeignFormatError:
    return ForeignFormatError(f"{path} is {name}, which sameloss does not read")
