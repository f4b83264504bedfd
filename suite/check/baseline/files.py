"""Reads and writes a baseline's file: JSON with a checksum, in which the model's part is packed.

The checksum is that of the parsed content, so other line endings or indentation do no harm.
"""

import base64
import json
import os
import zlib
from pathlib import Path
from typing import Any

import msgspec

from sameloss.common.checkpoint import manifest
from sameloss.common.checkpoint.formats.foreign import LFS_POINTER
from sameloss.common.drafts import write_whole
from sameloss.common.errors import UsageError, require
from sameloss.suite.check.baseline.contents import Baseline, Model, require_consistent

FORMAT, KIND = 1, "sameloss baseline"
MAX_BYTES = 32_000_000  # of the file, and of the model's part once it is unpacked
LINE = 960  # of the packed part


def read(path: Path) -> Baseline:
    """Raises UsageError, with one line, for any file but a whole baseline."""
    return _parsed(path, _content(path))


def write(path: Path, baseline: Baseline) -> int:
    """Write it whole or not at all, and return its size. A link keeps pointing at it."""
    model = msgspec.msgpack.encode(baseline.model)
    packed = base64.b64encode(zlib.compress(model)).decode()
    content = {"kind": KIND, "format": FORMAT, **msgspec.structs.asdict(baseline)}
    content["steps"] = msgspec.to_builtins(baseline.steps)
    content["model"] = [packed[at : at + LINE] for at in range(0, len(packed), LINE)]
    text = json.dumps(content | {"sha256": manifest.digest(content)}, indent=1) + "\n"
    require(
        max(len(text), len(model)) <= MAX_BYTES,
        f"{path} would hold more than {MAX_BYTES // 10**6} MB: record fewer steps or layers",
    )
    _parsed(path, json.loads(text))  # a file that cannot be read could not even be replaced
    require_replaceable(path)  # again, since the runs took time
    try:
        write_whole({Path(os.path.realpath(path)): text.encode()})
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return len(text)


def require_replaceable(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds anything but a whole baseline."""
    if os.path.lexists(path):
        try:
            read(path)
        except UsageError as error:
            raise UsageError(f"--record replaces only a baseline, and {error}") from None
    folder = Path(os.path.realpath(path)).parent
    require(folder.is_dir(), f"cannot write {path}: there is no folder {folder}")
    is_locked = path.exists() and not os.access(path, os.W_OK)
    require(os.access(folder, os.W_OK) and not is_locked, f"cannot write {path}: it is read-only")


def _content(path: Path) -> dict[str, Any]:
    try:
        size = path.stat().st_size
        require(path.is_file(), f"{path} is no regular file")
        require(size <= MAX_BYTES, f"{path} is no baseline: it has over {MAX_BYTES // 10**6} MB")
        with path.open("rb") as file:
            text = file.read(size)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    require(
        not text.startswith(LFS_POINTER),
        f"{path} is a Git LFS pointer: fetch the file with `git lfs pull`",
    )
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
        require(KIND.encode() not in text[:200], f"{path} is a baseline that was cut or edited")
    require(
        isinstance(content, dict) and content.get("kind") == KIND,
        f"{path} is no baseline of `sameloss check --record`",
    )
    return dict(content)


def _parsed(path: Path, content: dict[str, Any]) -> Baseline:
    try:
        manifest.verify_json(path, content, FORMAT)
        del content["format"], content["kind"]
        content["model"] = _unpacked(content["model"])
        baseline = msgspec.convert(content, Baseline)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError, zlib.error):
        raise UsageError(f"{path} is a damaged baseline: it is not in format {FORMAT}") from None
    try:
        require_consistent(baseline)
    except UsageError as error:
        raise UsageError(f"{path} is a damaged baseline: {error}") from None
    return baseline


def _unpacked(lines: list[str]) -> Model:
    packed = base64.b64decode("".join(lines), validate=True)
    return msgspec.msgpack.decode(zlib.decompressobj().decompress(packed, MAX_BYTES), type=Model)
