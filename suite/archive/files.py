"""An archive on disk: `archive.json`, and a zip for each checkpoint. See docs/formats.md."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

import sameloss
from sameloss.common.checkpoint import manifest
from sameloss.common.checkpoint.formats.views import reading
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.drafts import write_whole
from sameloss.common.errors import CheckpointError, UsageError, require
from sameloss.common.models import parameter_count
from sameloss.common.recording.history import Step
from sameloss.suite.archive.entry import Entry
from sameloss.suite.archive.pickles import require_allowed
from sameloss.suite.backend import FRAMEWORKS

FORMAT = 1
INDEX, STATE, CHECKPOINT = "archive.json", "state.npz", "checkpoint/"
# Each is ten times what `record` writes, or more.
MAX_BYTES, MAX_ENTRIES, MAX_PARAMETERS, MAX_RANKS = 32 << 20, 500, 100_000, 128
MAX_TOTAL = 512 << 20


class Recorded(msgspec.Struct):
    """A step after the save."""

    number: int
    loss: float
    rate: float | None
    gradient_norm: float | None
    samples: tuple[int, ...]


class Listed(msgspec.Struct):
    """An entry, as the index has it."""

    name: str
    version: str
    device: str
    sha256: str
    steps: list[Recorded]


def write(folder: Path, entries: Sequence[Entry]) -> int:
    """Write the archive, its index last, and return its size in bytes."""
    files, listed = {}, []
    for entry in entries:
        np.savez(state := io.BytesIO(), **entry.state)  # type: ignore[arg-type]
        members = {CHECKPOINT + name: content for name, content in entry.files.items()}
        files[folder / f"{entry.name}.zip"] = packed = _zip(members | {STATE: state.getvalue()})
        steps = [msgspec.convert(step, Recorded, from_attributes=True) for step in entry.steps]
        checksum = hashlib.sha256(packed).hexdigest()
        listed.append(Listed(entry.name, entry.version, entry.device, checksum, steps))
    index = {"format": FORMAT, "sameloss": sameloss.__version__}
    index["checkpoints"] = msgspec.to_builtins(listed)
    text = msgspec.json.encode({**index, "sha256": manifest.digest(index)})
    files[folder / INDEX] = msgspec.json.format(text, indent=1) + b"\n"
    write_whole(files)
    return sum(map(len, files.values()))


def read(folder: Path) -> list[Entry]:
    """Read and check all of an archive. It stays in memory, so what was checked is what loads."""
    require(folder.exists(), f"{folder} is not there")
    require((folder / INDEX).is_file(), f"{folder} is no archive of `sameloss record`: no {INDEX}")
    entries, total = [], 0
    for listed in _index(folder / INDEX):
        entries.append(entry := _entry(folder / f"{listed.name}.zip", listed))
        total += sum(map(len, entry.files.values())) + sum(t.nbytes for t in entry.state.values())
        require(total <= MAX_TOTAL, f"{folder} is over the limit of {MAX_TOTAL >> 20} MiB unpacked")
    return entries


def _index(path: Path) -> list[Listed]:
    text = _bytes_of(path)
    with reading(path):
        index = json.loads(text)
        if not isinstance(index, dict) or not {"format", "checkpoints"} <= index.keys():
            raise CheckpointError(f"{path} is not the index of an archive of `sameloss record`")
        if index["format"] != FORMAT:
            version = repr(index["format"])[:20]
            raise CheckpointError(f"{path} has format {version}: this sameloss reads only {FORMAT}")
        if index.pop("sha256") != manifest.digest(index):
            raise CheckpointError(f"{path} fails its own checksum")
        listed = msgspec.convert(index["checkpoints"], list[Listed])
    names = {each.name for each in listed if re.fullmatch(r"[a-z]\w{0,79}", each.name, re.ASCII)}
    require(len(names) == len(listed), f"{path} has a name that is repeated, or is no plain name")
    require(0 < len(names) <= MAX_ENTRIES, f"{path} must list from 1 to {MAX_ENTRIES} checkpoints")
    return listed


def _entry(path: Path, listed: Listed) -> Entry:
    packed = _bytes_of(path)
    require(hashlib.sha256(packed).hexdigest() == listed.sha256, f"{path} fails its checksum")
    with reading(path):
        members = _unzip(packed, path)
        state = {
            name.removesuffix(".npy"): np.load(io.BytesIO(content), allow_pickle=False)
            for name, content in _unzip(members.pop(STATE), path).items()
        }
        files = {name.removeprefix(CHECKPOINT): content for name, content in members.items()}
        for name in files:
            if not re.fullmatch(r"\.?\w[\w.-]*", name, re.ASCII):
                raise CheckpointError(f"{path} is refused: it holds a file called {name[:100]!r}")
        saved = Manifest.parse(files[manifest.NAME], path / manifest.NAME)
        steps = tuple(Step(**msgspec.structs.asdict(step)) for step in listed.steps)
    entry = Entry(listed.name, listed.version, listed.device, saved, files, state, steps)
    try:
        _require_replayable(entry)
    except UsageError as error:
        raise CheckpointError(f"{path} is refused: {error}") from None
    require_allowed(saved.kind, files, path)
    return entry


def _require_replayable(entry: Entry) -> None:
    saved, recipe = entry.manifest, entry.manifest.recipe
    require(saved.framework in FRAMEWORKS, f"no framework is called {str(saved.framework)[:40]!r}")
    require((saved.kind == "dcp") == (saved.framework == "torch"), "its format is another's")
    sizes = (recipe.model.layers, recipe.model.length, recipe.model.experts, recipe.data.samples)
    is_small = max(*sizes, recipe.data.batch) <= 256 and saved.layout.world <= MAX_RANKS
    require(is_small and parameter_count(recipe.model) <= MAX_PARAMETERS, "its run is too large")
    require(not recipe.data.tokens and not recipe.data.workers, "its data is not the recipe's own")
    require(entry.name.startswith(f"{saved.framework}_"), "its name is another framework's")
    require(entry.state and entry.scenario, "it has no state")
    checksums = {name: hashlib.sha256(each).hexdigest() for name, each in entry.files.items()}
    del checksums[manifest.NAME]
    listed = {name: each["sha256"] for name, each in saved.files.items()}
    require(checksums == listed, "its files are not those that its manifest lists")


def _bytes_of(path: Path) -> bytes:
    require(path.is_file(), f"{path} is missing")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    return path.read_bytes()


def _zip(members: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _unzip(packed: bytes, source: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        if sum(each.file_size for each in archive.infolist()) > MAX_BYTES:
            raise CheckpointError(f"{source} is over the limit of {MAX_BYTES >> 20} MiB unpacked")
        return {each.filename: archive.open(each).read(each.file_size) for each in archive.filelist}
