"""All that `inspect` finds out about a checkpoint, or about each of a run's."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint.formats.contents import Inert, StoredTensor, Value
from sameloss.common.checkpoint.formats.views import Start, View
from sameloss.common.checkpoint.inspection.kinds import Summary, summarise
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.opening import is_ours
from sameloss.common.checkpoint.inspection.run_folders import Run
from sameloss.common.checkpoint.inspection.scanning import Health, scan
from sameloss.common.checkpoint.mapping.storage import Storage
from sameloss.common.errors import CheckpointError

# Each verdict with its exit status, from the best to the worst.
VERDICTS = {"whole": 0, "nan": 1, "unusable": 1, "refused": 2, "damaged": 2}


@dataclass
class Findings:
    checkpoint: Checkpoint
    damage: list[str]
    summary: Summary | None = None  # if anything could be read
    health: dict[str, Health] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.checkpoint.path

    @property
    def refused(self) -> list[str]:
        return self.checkpoint.refused

    @property
    def verdict(self) -> str:
        if self.damage:
            return "damaged"
        if self.refused:
            return "refused"
        if self.checkpoint.unusable:
            return "unusable"
        return "nan" if any(each.nan for each in self.health.values()) else "whole"

    @property
    def unchecked(self) -> list[Path]:
        """The files whose bytes no checksum covers."""
        if self.checkpoint.verified:
            return []
        checked = {each.path for each in self.checkpoint.contents.records}
        files = self.checkpoint.contents.files
        return [path for path in files if path not in checked and path.stat().st_size]

    def as_json(self) -> dict[str, Any]:
        found = {
            "path": str(self.path),
            "status": self.verdict,
            "damage": self.damage,
            "refused": self.refused,
            "unusable": self.checkpoint.unusable,
        }
        if not self.summary:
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
            "notes": self.checkpoint.notes,
            "tensors": {
                name: {"kind": kinds.get(name), **_tensor(each, self.health.get(name))}
                for name, each in contents.tensors.items()
            },
            "values": {name: _value(each) for name, each in contents.values.items()},
        }


@dataclass
class RunFindings:
    run: Run
    listed: dict[str, Findings]  # by the members' names
    not_read: list[Path]
    notes: list[str]

    @property
    def loaded(self) -> Findings | None:
        """The checkpoint that our own loader would take, if the run is one of ours."""
        latest = self.run.latest
        return self.listed.get(latest.name) if latest and is_ours(latest) else None

    @property
    def judged(self) -> list[Findings]:
        """The checkpoints that decide the verdict: no older step, if our loader has its latest."""
        loaded = self.loaded
        older = {each.path for each in self.run.members if loaded and each.is_numbered}
        return [each for each in self.listed.values() if each is loaded or each.path not in older]

    @property
    def damage(self) -> list[str]:
        return self.run.damage + [line for each in self.judged for line in each.damage]

    @property
    def refused(self) -> list[str]:
        return [line for each in self.judged for line in each.refused]

    @property
    def verdict(self) -> str:
        return "damaged" if self.run.damage else _worst(each.verdict for each in self.judged)

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"path": str(self.run.path)}
        if self.loaded:
            found = self.loaded.as_json()
        return found | {
            "status": self.verdict,
            "damage": self.damage,
            "refused": self.refused,
            "unusable": [line for each in self.judged for line in each.checkpoint.unusable],
            "not_read": found.get("not_read", []) + list(map(str, self.not_read)),
            "notes": found.get("notes", []) + self.notes,
            "checkpoints": [each.as_json() for each in self.listed.values()],
            "latest": self.run.latest and str(self.run.latest),
        }


def inspect(checkpoint: Checkpoint, start: Start) -> Findings:
    """Read every value of an opened checkpoint."""
    health, damage = scan(checkpoint.contents, start(checkpoint.size))
    found = Findings(checkpoint, checkpoint.damage + damage, None, health)
    with suppress(CheckpointError):  # the step may be in a tensor, whose damage is known by now
        found.summary = summarise(checkpoint.contents) if checkpoint.has_state else None
    return found


def inspect_run(run: Run, start: Start, storage: Storage | None = None) -> RunFindings:
    """Read each checkpoint of a run, and name what else its folder holds."""
    found = RunFindings(run, {}, list(run.others), list(run.notes))
    for member in run.members:
        checkpoint = member.open(storage)
        if checkpoint.has_state or checkpoint.errors:
            found.listed[member.name] = inspect(checkpoint, start)
        found.not_read += checkpoint.others.values() if not checkpoint.manifest else ()
        found.notes += checkpoint.notes
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _worst(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=list(VERDICTS).index, default="whole")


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
