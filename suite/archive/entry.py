"""One recorded checkpoint, and the case that resumes it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from sameloss.common.arrays import Tensors
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.checkpoint.store import Store
from sameloss.common.recording.history import History, Snapshot, Step
from sameloss.common.recording.journal import read_history
from sameloss.common.recording.state import kind_of
from sameloss.common.spec.phase import Load, Phase, Save, Train
from sameloss.common.spec.scenario import Check, Close, MatchesReferee, ResumesFrom, Scenario
from sameloss.common.state.keys import Kind
from sameloss.common.state.regions import Shard


@dataclass(frozen=True)
class Entry:
    name: str
    version: str  # of the framework that saved it
    device: str
    manifest: Manifest
    files: dict[str, bytes]  # the checkpoint, as the framework wrote it
    state: Tensors  # the whole state, just before the save
    steps: tuple[Step, ...]  # those after the save

    @staticmethod
    def of(name: str, version: str, device: str, phase: Phase, folder: Path) -> Entry:
        """Gather what a phase that saved once has left in its folder."""
        history = read_history(folder, phase.layout)
        checkpoint = Store(folder / "checkpoints").latest()
        manifest, (saving,) = Manifest.read(checkpoint), history.at("saving")
        paths = sorted(path for path in checkpoint.rglob("*") if path.is_file())
        files = {path.relative_to(checkpoint).as_posix(): path.read_bytes() for path in paths}
        steps = (replace(s, fingerprints={}) for s in history.steps if s.number > manifest.step)
        return Entry(name, version, device, manifest, files, saving.tensors, tuple(steps))

    @property
    def saver(self) -> Phase:
        """The phase that was recorded. It never runs again: `history` stands for it."""
        saved = self.manifest
        actions = (
            Train(saved.step),
            Save(self.name, saved.kind != "fleet"),
            Train(len(self.steps)),
        )
        return Phase(saved.layout, saved.recipe, actions, framework=saved.framework)

    @property
    def scenario(self) -> Scenario:
        saver = self.saver
        resumed = replace(saver, actions=(Load(self.name), Train(len(self.steps))), after=saver)
        checks: list[Check] = [ResumesFrom(resumed, self.manifest.step)]
        if not saver.recipe.model.dropout:
            checks += [Close(resumed, saver), MatchesReferee(resumed)]
        return Scenario(self.name, tuple(checks))

    def history(self, device: str) -> History:
        """What the saver recorded, as far as it holds for a resume on this kind of device."""
        state, unproven = self.state, set()
        if self.manifest.recipe.model.dropout:
            unproven.add("the losses under dropout, whose masks may change with the version")
            if device != self.device:
                state = {key: state[key] for key in state if kind_of(key) is not Kind.RNG}
                unproven.add("generators that were saved on another kind of device")
        shards = {key: [(0, Shard.whole(key, values))] for key, values in state.items()}
        step = self.manifest.step
        saving = Snapshot("saving", step, self.manifest.layout, shards, self.name)
        return History(list(self.steps), [saving], [step], unproven=unproven, is_archived=True)
