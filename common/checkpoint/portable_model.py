"""The portable model: the folder that `save_portable` writes. See docs/formats.md."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from sameloss.common.checkpoint import manifest, portable, store, tensorfile
from sameloss.common.checkpoint.formats import safetensors
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.formats.views import Advance, reading
from sameloss.common.checkpoint.manifest import NAME, PORTABLE_MODEL
from sameloss.common.errors import CheckpointError
from sameloss.common.recording import state

FORMAT = 2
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
    in_out: list[str] = field(default_factory=list)  # matrices that Torch's layer has transposed
    # What `convert` could not tell from the files, and leaves to the model that loads them:
    as_saved: list[str] = field(default_factory=list)  # matrices that lie as their layer had them
    numbering: Numbering | None = None
    files: manifest.Files = field(default_factory=dict)


def recognises(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return bool(json.loads((folder / NAME).read_bytes()).get("kind") == PORTABLE_MODEL)
    return False


def write(
    target: Path,
    about: ModelManifest,
    *files: Mapping[str, StoredTensor],
    advance: Advance = lambda _: None,
    then: Callable[[], None] = lambda: None,
) -> None:
    """Write the parameters and the optimizer's state, whole or not at all. `then` may stop it."""
    target = Path(os.path.realpath(target))
    if target == Path.cwd():
        raise CheckpointError(f"{target} is the working directory: name a folder inside it")
    with portable.writing(target) as folder:
        store.recover(target)
        _require_replaceable(target)
        checksums = {
            name: tensorfile.write_stored(folder / name, file, advance)
            for name, file in zip(portable.FILES.values(), files, strict=True)
        }
        about = replace(about, files=manifest.list_files(folder, checksums))
        manifest.write_json(folder, {"format": FORMAT, "kind": PORTABLE_MODEL, **asdict(about)})
        then()
        _require_replaceable(target)  # files may have appeared there since
        if target.exists() and any(target.iterdir()):
            _require_unchanged(target)


def read(folder: Path) -> tuple[ModelManifest, Contents]:
    """Verify the checksums, and list the tensors. A tied one is listed under each name."""
    if not folder.exists() and store.displaced(folder).exists():
        folder = store.displaced(folder)  # a save was killed between its two renames
    about, contents = _manifest(folder), Contents()
    manifest.verify(folder, about.files)
    for name in portable.FILES.values():
        contents.add(safetensors.read(folder / name))
    with reading(folder / NAME):
        for alias, name in about.tied.items():
            tensor = contents.tensors[state.parameter_key(name)]
            contents.tensors[state.parameter_key(alias)] = tensor
    return about, contents


def _manifest(folder: Path) -> ModelManifest:
    path = folder / NAME
    if not path.is_file():
        raise CheckpointError(f"{path if folder.exists() else folder} is missing")
    with reading(path):
        content = json.loads(path.read_bytes())
        if content.get("kind") != PORTABLE_MODEL:
            raise CheckpointError(f"{folder} was not written by save_portable")
        manifest.verify_json(path, content, FORMAT)
        del content["format"], content["kind"]
        if content["files"].keys() != set(portable.FILES.values()):
            raise ValueError("it lists other files")
        if numbering := content.get("numbering"):
            content["numbering"] = Numbering(**numbering)
        return ModelManifest(**content)


def _require_replaceable(target: Path) -> None:
    if not target.exists():
        return
    own = {NAME, *portable.FILES.values()} if recognises(target) else set()
    for path in sorted(target.iterdir()) if target.is_dir() else [target]:
        if path.name not in own or path.is_symlink() or not path.is_file():
            raise CheckpointError(
                f"save_portable did not write {path}: move it, or choose another folder"
            )


def _require_unchanged(target: Path) -> None:
    """A file with our name and other contents may be someone's own work."""
    try:
        manifest.verify(target, _manifest(target).files)
    except CheckpointError as error:
        raise CheckpointError(f"{error}, so {target} is not replaced: remove it first") from None
