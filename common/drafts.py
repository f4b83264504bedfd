"""Writing files whole or not at all."""

import os
from collections.abc import Mapping
from pathlib import Path

# Only our drafts have such a name, so it is safe to delete those that a kill left behind.
LEFTOVERS = f".sameloss-{'[0-9a-f]' * 16}.draft"


def write_whole(files: Mapping[Path, bytes]) -> None:
    """Write drafts of all files, then rename them. An OSError names the file that failed."""
    drafts = {path: path.with_name(f".sameloss-{os.urandom(8).hex()}.draft") for path in files}
    try:
        for path, draft in drafts.items():
            with draft.open("xb") as file:
                file.write(files[path])
        for path, draft in drafts.items():
            draft.rename(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
