"""Tells a file of tensors from a log, by its content and its name."""

import enum
import mimetypes
import re
from contextlib import suppress
from pathlib import Path

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.formats.contents import Inert, head
from sameloss.common.errors import CheckpointError

LOG = re.compile(
    r"\.(log|out|err|csv|jsonl)(\.\d+)?(\.gz)?$|tfevents|vdlrecords|workerlog|(^|/)wandb/"
)
# Files with these names hold tensors, even if they are damaged or cannot be read.
SUFFIXES = {
    ".ckpt", ".pt", ".pt2", ".pth", ".safetensors", ".npy", ".npz", ".nemo",
    ".pdparams", ".pdopt", ".pdiparams", ".pdema", ".pdstates", ".pdtensor",
}  # fmt: skip
# Binary files that hold no state of a training: programs, databases of metrics, profiles, media.
OTHER_MAGIC = (b"\x7fELF", b"SQLite format", b"%PDF")
OTHER_NAME = re.compile(
    r"\.(pyc|prof|nsys-rep|json\.gz|webp)$|\.(db|sqlite3?)-(journal|wal|shm)$"
    r"|/\.git/(?!lfs/|annex/)"  # `git status` rewrites the index
)
MEDIA = ("image/", "audio/", "video/")
SMALL_PICKLE = 1 << 24  # one that is quickly searched for tensors


class FileKind(enum.Enum):
    TENSORS = enum.auto()
    BINARY = enum.auto()  # of no known format, so it may hold tensors
    OTHER = enum.auto()


def kind_of_file(path: Path) -> FileKind:
    """Classify a file. Whatever is empty, or no regular file, is `OTHER`."""
    try:
        if not path.is_file() or not path.stat().st_size:
            return FileKind.OTHER
        start, stored = head(path, 4096), formats.recognise(path)
    except OSError:
        return FileKind.TENSORS if path.suffix.lower() in SUFFIXES else FileKind.OTHER
    if formats.is_shard(path) or path.suffix.lower() in SUFFIXES:
        return FileKind.TENSORS
    if stored not in (None, "index"):
        return FileKind.OTHER if stored == "pickle" and _is_plain(path) else FileKind.TENSORS
    is_media = (mimetypes.guess_type(path.name)[0] or "").startswith(MEDIA)
    is_named = LOG.search(str(path)) or OTHER_NAME.search(str(path)) or is_media
    is_other = b"\0" not in start or start.startswith(OTHER_MAGIC) or is_named
    return FileKind.OTHER if is_other else FileKind.BINARY


def _is_plain(pickle: Path) -> bool:
    """Whether it holds only numbers and text, as a history of losses does."""
    with suppress(CheckpointError, OSError):
        if pickle.stat().st_size <= SMALL_PICKLE:
            contents = formats.read(pickle, "pickle")
            objects = (each for each in contents.values.values() if isinstance(each, Inert))
            return not contents.tensors and not any(True for _ in objects)
    return False
