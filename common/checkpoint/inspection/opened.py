"""A checkpoint that has been opened: what was read of it, and what could not be."""

from dataclasses import dataclass, field
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.formats.refusals import RefusedError
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.checkpoint.portable_model import ModelManifest
from sameloss.common.errors import CheckpointError


@dataclass
class Checkpoint:
    path: Path
    contents: Contents = field(default_factory=Contents)
    writer: str = ""  # the trainer, or the kind in our manifest
    manifest: Manifest | None = None
    others: dict[str, Path] = field(default_factory=dict)  # the files that were not read
    verified: int = 0  # how many files matched the checksums of our manifest
    errors: list[CheckpointError] = field(default_factory=list)
    foreign: dict[Path, RefusedError] = field(default_factory=dict)  # `others` with tensors
    unusable: list[str] = field(default_factory=list)  # why a model in it cannot be loaded
    unjoined: list[str] = field(default_factory=list)  # what stays in each rank's pieces, and why
    unjoined_weights: list[str] = field(default_factory=list)  # those not just of an optimizer

    about: ModelManifest | None = None  # if it is a portable model

    @property
    def damage(self) -> list[str]:
        return list(dict.fromkeys(str(e) for e in self.errors if not isinstance(e, RefusedError)))

    @property
    def refused(self) -> list[str]:
        return list(dict.fromkeys(str(e) for e in self.errors if isinstance(e, RefusedError)))

    @property
    def notes(self) -> list[str]:
        foreign = [f"{error}." for error in self.foreign.values() if error not in self.errors]
        return list(dict.fromkeys(self.contents.notes + self.unjoined + foreign))

    @property
    def has_state(self) -> bool:
        """Whether anything was read, apart from settings in JSON."""
        return any(kind != "json" for kind in self.contents.files.values())

    @property
    def format(self) -> str:
        if self.manifest:
            return self.manifest.kind
        kinds = ", ".join(k for k in dict.fromkeys(self.contents.files.values()) if k != "json")
        return f"{self.writer} ({kinds})" if self.writer else kinds

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self.contents.tensors.values())
