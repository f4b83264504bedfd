"""The portable model: the folder that `save_portable` writes. See docs/formats.md."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from sameloss.common.checkpoint import manifest, portable, portable_shards, store, tensorfile
from sameloss.common.checkpoint.formats import safetensors
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.formats.views import Advance, reading
from sameloss.common.checkpoint.manifest import NAME, PORTABLE_MODEL
from sameloss.common.checkpoint.tensorfile import Outline
from sameloss.common.errors import CheckpointError
from sameloss.common.recording import state

FORMAT = 2
ALL = slice(None)
ADAMS = ("Adam", "AdamW")
ANY_ADAM = "Adam or AdamW"  # their state is alike, and not all files tell them apart


@dataclass(frozen=True)
class Numbering:
    """Describes an optimizer whose state has numbers in place of its parameters' names."""

    groups: list[int]  # how many parameters each has
    order: list[str]  # of the saved model's tensors, if the files kept that
    follows_the_model: bool  # whether each group is known to be in the model's order


@dataclass(frozen=True)
class ModelManifest:
    framework: str
    optimizer: str | None  # its kind
    trained: list[str]  # the parameters that the optimizer updates
    tied: dict[str, str]  # each further name of a tensor, with the name under which it is stored
    in_out: list[str] = field(default_factory=list)  # matrices that their layer had transposed
    # What `convert` could not tell from the files, and leaves to the model that loads them:
    as_saved: list[str] = field(default_factory=list)  # matrices that lie as their layer had them
    numbering: Numbering | None = None
    files: manifest.Files = field(default_factory=dict)


def recognises(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return bool(json.loads((folder / NAME).read_bytes()).get("kind") == PORTABLE_MODEL)
    return False


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """Yield the hidden folder that replaces `target`, if that has only a portable model's files."""
    if target == Path.cwd():
        raise CheckpointError(f"{target} is the working directory: name a folder inside it")
    with portable.writing(target) as folder:
        store.recover(target)
        _require_replaceable(target)
        yield folder
        _require_replaceable(target)  # files may have appeared there since


def write(
    target: Path,
    about: ModelManifest,
    *files: Mapping[str, StoredTensor],
    advance: Advance = lambda _: None,
    then: Callable[[], None] = lambda: None,
) -> None:
    """Write the parameters and the optimizer's state, whole or not at all. `then` may stop it."""
    target = Path(os.path.realpath(target))
    with writing(target) as folder:
        checksums = {
            name: tensorfile.write_stored(folder / name, file, advance)
            for name, file in zip(portable.FILES.values(), files, strict=True)
        }
        write_manifest(folder, replace(about, files=manifest.list_files(folder, checksums)))
        then()
        require_unchanged(target)


def write_manifest(folder: Path, about: ModelManifest, sharded: Outline | None = None) -> None:
    """`sharded` has the type and shape of each whole tensor, if the files are those of ranks."""
    manifest.check_sizes(folder, about.files)
    content = {"format": FORMAT, "kind": PORTABLE_MODEL, **asdict(about)}
    manifest.write_json(folder, content if sharded is None else content | {"sharded": sharded})


def read(folder: Path, share: slice = ALL) -> tuple[ModelManifest, Contents]:
    """Verify the checksums, and list the tensors. A tied one is listed under each name.

    Ranks that read the same folder may each verify only their `share` of the files."""
    folder = _current(folder)
    (about, sharded), contents = _manifest(folder), Contents()
    _verify(folder, about.files, share)
    if sharded is None:
        for name in portable.FILES.values():
            contents.add(safetensors.read(folder / name))
    else:
        contents = portable_shards.read(folder, about.files, sharded)
    with reading(folder / NAME):
        for alias, name in about.tied.items():
            tensor = contents.tensors[state.parameter_key(name)]
            contents.tensors[state.parameter_key(alias)] = tensor
    return about, contents


def identity(folder: Path) -> str | None:
    """What tells one save from another, or None if there is none."""
    with suppress(OSError):
        return manifest.checksum(_current(folder) / NAME)
    return None


def copy_of(folder: Path) -> tuple[str | None, object]:
    """Return its identity, and what tells it from a copy of it on another host."""
    folder = _current(folder)
    _manifest(folder)
    status = (folder / NAME).stat()
    return identity(folder), (status.st_ino, status.st_ctime_ns)


def require_unchanged(target: Path, share: slice = ALL) -> None:
    """A file with our name and other contents may be someone's own work."""
    if target.exists() and any(target.iterdir()):
        with _sparing(target):
            _verify(target, _manifest(target)[0].files, share)


def _current(folder: Path) -> Path:
    """A save may have been killed between its two renames."""
    old = store.displaced(Path(os.path.realpath(folder))) if not folder.exists() else folder
    return old if old.exists() else folder


def _verify(folder: Path, files: manifest.Files, share: slice) -> None:
    manifest.check_sizes(folder, files)
    manifest.verify(folder, {name: files[name] for name in list(files)[share]})


def _manifest(folder: Path) -> tuple[ModelManifest, Outline | None]:
    path = folder / NAME
    if not path.is_file():
        raise CheckpointError(f"{path if folder.exists() else folder} is missing")
    with reading(path):
        content = json.loads(path.read_bytes())
        if content.get("kind") != PORTABLE_MODEL:
            raise CheckpointError(f"{folder} was not written by save_portable")
        manifest.verify_json(path, content, FORMAT)
        del content["format"], content["kind"]
        sharded, files = content.pop("sharded", None), content["files"]
        of_ranks = map(portable_shards.file_name, range(len(files)))
        if files.keys() != set(portable.FILES.values() if sharded is None else of_ranks):
            raise ValueError("it lists other files")
        if numbering := content.get("numbering"):
            content["numbering"] = Numbering(**numbering)
        return ModelManifest(**content), sharded


def _require_replaceable(target: Path) -> None:
    if not target.exists():
        return
    own = set()
    if recognises(target):
        with _sparing(target):
            own = {NAME, *_manifest(target)[0].files}
    for path in sorted(target.iterdir()) if target.is_dir() else [target]:
        if path.name not in own or path.is_symlink() or not path.is_file():
            raise CheckpointError(
                f"save_portable did not write {path}: move it, or choose another folder"
            )


@contextmanager
def _sparing(target: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{error}, so {target} is not replaced: remove it first") from None
