"""All that `inspect` finds out about a checkpoint, or about each of a run's."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint.formats.arrays import View
from sameloss.common.checkpoint.formats.contents import Inert, StoredTensor, Value
from sameloss.common.checkpoint.inspection.folders import CHECKPOINT, visible
from sameloss.common.checkpoint.inspection.kinds import Summary, summarise
from sameloss.common.checkpoint.inspection.opening import Checkpoint, open_checkpoint
from sameloss.common.checkpoint.inspection.scanning import Advance, Health, scan
from sameloss.common.errors import CheckpointError

Start = Callable[[int], Advance]  # is told how many bytes are to be read
VERDICTS = ("whole", "nan", "damaged")


@dataclass
class Findings:
    """Damage to the structure leaves nothing else to tell."""

    path: Path
    damage: list[str]
    checkpoint: Checkpoint | None = None
    summary: Summary | None = None
    health: dict[str, Health] = field(default_factory=dict)

    @property
    def status(self) -> int:
        return 2 if self.damage else int(any(each.nan for each in self.health.values()))

    @property
    def unchecked(self) -> list[Path]:
        """The files whose bytes no checksum covers."""
        if not self.checkpoint or self.checkpoint.verified:
            return []
        checked = {each.path for each in self.checkpoint.contents.records}
        files = self.checkpoint.contents.files
        return [path for path in files if path not in checked and path.stat().st_size]

    def as_json(self) -> dict[str, Any]:
        found = {"path": str(self.path), "status": VERDICTS[self.status], "damage": self.damage}
        if not (self.checkpoint and self.summary):
            return found
        contents, summary = self.checkpoint.contents, self.summary
        kinds = {name: kind for kind, names in summary.kinds.items() for name in names}
        return found | {
            "format": self.checkpoint.format,
            "step": summary.step,
            "step_from": summary.step_from,
            "parameters": summary.parameters,
            "dtypes": summary.dtypes,
            "state": {kind: bool(names) for kind, names in summary.kinds.items()},
            "files": {str(path): kind for path, kind in contents.files.items()},
            "without_checksums": list(map(str, self.unchecked)),
            "not_read": list(map(str, self.checkpoint.others.values())),
            "notes": contents.notes,
            "tensors": {
                name: {"kind": kinds.get(name), **_tensor(each, self.health.get(name))}
                for name, each in contents.tensors.items()
            },
            "values": {name: _value(each) for name, each in contents.values.items()},
        }


def inspect(path: Path, start: Start, without: Collection[Path] = ()) -> Findings:
    try:
        checkpoint = open_checkpoint(path, without)
    except CheckpointError as error:
        return Findings(path, [str(error)])
    health, damage = scan(checkpoint.contents, start(checkpoint.size))
    found = Findings(path, damage, checkpoint, None, health)
    with suppress(CheckpointError):  # the step may be in a tensor, whose damage is known by now
        found.summary = summarise(checkpoint.contents)
    return found


def inspect_run(path: Path, members: list[Path], start: Start) -> list[Findings]:
    """Each numbered checkpoint, and last what else the folder holds, such as a final model."""
    rest = [each for each in visible(path) if each not in members]
    found = [inspect(each, start) for each in members]
    if any(CHECKPOINT.fullmatch(each.name) for each in rest):
        found.append(inspect(path, start, [*members, *filter(Path.is_dir, rest)]))
    for folder in sorted(filter(Path.is_dir, rest)):  # such as `best`
        if any(CHECKPOINT.fullmatch(each.name) for each in folder.iterdir()):
            found.append(inspect(folder, start))
    return found


def _tensor(tensor: StoredTensor, health: Health | None) -> dict[str, Any]:
    files = (s.array.extent.path for s in tensor.shards if isinstance(s.array, View))
    found = {"dtype": tensor.dtype, "shape": tensor.shape, "files": sorted(set(map(str, files)))}
    if not health:
        return found | {"damaged": True}
    return found | {"nan": health.nan, "infinite": health.infinite, "all_zero": health.is_zero}


def _value(value: Value) -> Any:
    if isinstance(value, list):
        return list(map(_value, value))
    if isinstance(value, Inert):
        return {"record": value.text}
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value
