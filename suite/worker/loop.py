"""The one loop that runs a phase's actions, for both frameworks."""

import json
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sameloss.common.checkpoint import portable
from sameloss.common.checkpoint.convert import convert
from sameloss.common.checkpoint.manifest import EXTRA, HUGGINGFACE, PORTABLE, Manifest
from sameloss.common.checkpoint.store import Store, aside
from sameloss.common.data import Sampler
from sameloss.common.errors import CheckpointError, require
from sameloss.common.generation import continuations
from sameloss.common.models import initial_weights, parameter_shapes
from sameloss.common.recording import state
from sameloss.common.recording.journal import Journal
from sameloss.common.spec.phase import (
    Action,
    Convert,
    Damage,
    Evaluate,
    FillDisk,
    Generate,
    Kill,
    Load,
    Phase,
    Save,
    Train,
)
from sameloss.common.spec.recipe import AVERAGE
from sameloss.common.state.regions import Shard
from sameloss.suite.backend import backend_for
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Saving, Trainer
from sameloss.suite.worker import sabotage
from sameloss.suite.worker.workarounds import unproven

CONVERTED = ".portable"


class Refused(Exception):
    """No whole checkpoint was found, so the phase must not train."""


class Pending(NamedTuple):
    """A save that has started but is not yet committed as the latest checkpoint."""

    tag: str
    manifest: Manifest
    saving: Saving
    keep: int | None
    release_writer: Callable[[], None] | None


class Loop:
    """Runs a phase's actions on one rank's trainer, and records what happens in the journal."""

    def __init__(self, phase: Phase, context: RankContext, journal: Journal) -> None:
        self.phase, self.recipe, self.context, self.journal = phase, phase.recipe, context, journal
        self.sampler, self.store = Sampler(phase.recipe), Store(context.folder / "checkpoints")
        self.step = self.loads = self.barriers = 0
        self.trained = False
        self.pending: Pending | None = None
        # A phase that resumes starts from other weights and other generator states, so only the
        # checkpoint can carry state across.
        seed_offset = len(phase.chain) if phase.resumes else 0
        # Tensor-parallel peers must draw the same masks, so `tp_rank` is not in the seed.
        seed_text = f"{self.recipe.seed} {seed_offset} {context.pp_rank} {context.dp_rank}"
        seed_text += f" {context.cp_rank}" if context.cp_rank else ""
        random_seed = zlib.crc32(seed_text.encode()) >> 1
        self.backend = backend_for(phase.framework)
        self.trainer = self.start(random_seed, seed_offset)
        self.loader = None
        if self.recipe.data.workers:
            self.loader = self.backend.loader_module().build(context, self.recipe)

    def start(self, random_seed: int, seed_offset: int) -> Trainer:
        """Build the trainer, and give it its starting weights."""
        trainer = self.backend.trainer_module().build(self.context, self.recipe, random_seed)
        weights = initial_weights(self.recipe.model, self.recipe.seed + seed_offset)
        weights |= {name: weights[name.removeprefix(AVERAGE)] for name in self.recipe.averages}
        trainer.restore({state.parameter_key(name): weights[name] for name in weights})
        return trainer

    def run(self, action: Action) -> None:
        if isinstance(action, Save | Load | Convert | Damage):
            self.commit()
        match action:
            case Train(steps):
                for _ in range(steps):
                    self.train()
            case Save():
                self.save(action)
            case Load():
                self.load(action)
            case Convert():
                self.convert()
            case Evaluate():
                self.evaluate()
            case Generate(prompts):
                self.generate(prompts)
            case Kill(at):
                self.barrier()
                sabotage.kill(at, self.context)
            case FillDisk():
                sabotage.fill_disk(self.context)
            case Damage(how, tag):
                if self.context.rank == 0:
                    sabotage.damage(how, self.store, tag)
                self.barrier()

    def finish(self) -> None:
        self.commit()
        self.snapshot("end")
        if self.loader:
            self.loader.close()
        self.barrier()

    def barrier(self) -> None:
        """Wait for all ranks. It uses files, since a collective may time out while rank 0 verifies
        or converts a checkpoint."""
        self.barriers += 1
        self.context.meet(f"barrier-{self.barriers}")

    def train(self) -> None:
        batch = self.sampler.next_batch().share(self.context.dp_rank, self.phase.layout.dp)
        if self.loader:  # our sampler then only counts the samples
            batch = self.loader.next_batch()
        loss, rate, gradients, settings = self.trainer.train(batch)
        self.step += 1
        self.record_routes(held_out=False)
        squares = {
            f"{key}{region.offset}{region.flat}": float(np.square(values, dtype=np.float64).sum())
            for key, region, values in gradients
        }
        fingerprints = {
            key: repr(value) for key, value in {**self.trainer.scalars(), **settings}.items()
        }
        if self.recipe.model.dropout:
            where = self.phase.layout.describe(self.context.rank)
            fingerprints[f"rng/generator ({where})"] = (
                f"{zlib.crc32(self.trainer.random_state()):08x}"
            )
        fields = {
            "loss": loss,
            "rate": rate,
            "samples": batch.ids.tolist(),
            "fingerprints": fingerprints,
        }
        self.journal.record("step", (), step=self.step, squares=squares, **fields)
        if self.phase.watch == "steps" or (self.phase.watch == "state" and not self.trained):
            self.journal.record("snapshot", gradients, moment="gradient", step=self.step, tag="")
        if self.phase.watch == "steps":
            self.snapshot("stepped")
        self.trained = True

    def record_routes(self, held_out: bool) -> None:
        if self.recipe.has_experts:
            shards = [Shard.whole(*item) for item in self.trainer.routes().items()]
            self.journal.record("routes", shards, step=self.step, held_out=held_out)

    def save(self, request: Save) -> None:
        tag = request.tag or f"step-{self.step}"
        folder = aside(self.store.root / tag)
        self.snapshot("saving", tag)
        if self.context.rank == 0:
            self.store.begin(tag)
            for name, text in request.extra:
                (folder / EXTRA).mkdir(exist_ok=True)
                (folder / EXTRA / name).write_bytes(text.encode())
        self.barrier()
        if request.background and self.context.device.is_cpu:
            unproven("a background save's copy from a device to the host")
        release = sabotage.hold_background_writes() if request.background else None
        if request.huggingface:
            self.export(folder)
            saving = Saving(HUGGINGFACE)
        else:
            if self.loader:
                self.loader.save(folder)
            saving = self.trainer.save(folder, request)
        self.pending = Pending(tag, self.manifest(saving.kind), saving, request.keep, release)
        self.snapshot("saved", tag)
        self.journal.record("save", step=self.step)
        if not request.background:
            self.commit()

    def export(self, folder: Path) -> None:
        self.backend.export_module().save(self.trainer, folder)

    def manifest(self, kind: str) -> Manifest:
        scalars = self.trainer.scalars()
        schedule = {"step": int(scalars.pop(state.SCHEDULER_STEP))}
        scaler = {key.removeprefix("scaler/"): value for key, value in scalars.items()} or None
        saved_by = (str(self.phase.framework), self.phase.layout, self.recipe)
        manifest = Manifest(kind, *saved_by, self.step, self.sampler.consumed, schedule, scaler)
        return replace(manifest, device=self.context.device.kind)

    def commit(self) -> None:
        """Once every rank's files are written, make the pending checkpoint the latest."""
        if self.pending is None:
            return
        (tag, manifest, saving, keep, release_writer), self.pending = self.pending, None
        if release_writer:
            release_writer()
        saving.wait()
        self.journal.record("written")  # so the work counts even if a kill comes next
        self.barrier()
        if self.context.rank == 0:
            self.store.commit(tag, manifest)
            if keep:
                self.store.prune(keep)
        self.barrier()

    def convert(self) -> None:
        if self.context.rank == 0:
            source = self.store.latest()
            convert(source, source.with_name(source.name + CONVERTED))
            self.store.point_at(source.name + CONVERTED)
        self.barrier()

    def load(self, request: Load) -> None:
        if self.trained:
            self.snapshot("end")
        folder, damage = self.choose(request.tag)
        if folder is None:
            self.journal.record("load", step=self.step, tag=None, damage=damage, extra={})
            raise Refused
        manifest, tag = Manifest.read(folder), folder.name.removesuffix(CONVERTED)
        self.require_same_model(folder, manifest)
        require(
            request.weights_only or bool(manifest.recipe.average) == bool(self.recipe.average),
            "a resume cannot start or stop keeping an average: load with weights_only=True",
        )
        if request.weights_only:
            self.snapshot("loading", tag)
        if manifest.kind == HUGGINGFACE:
            self.load_export(folder, manifest, request)
        elif manifest.kind == PORTABLE:
            saved = portable.read(folder, manifest)
            if request.weights_only:
                saved = {
                    key: saved[key] for key in map(state.parameter_key, self.recipe.parameters)
                }
            self.trainer.restore(saved)
        else:
            require(
                manifest.framework == self.phase.framework,
                f"{manifest.framework} saved {folder.name}: put Convert() before Load()",
            )
            # The frameworks unpickle what they load, so they get only what this run saved.
            require(folder.parent == self.store.root, f"{folder} must be converted first")
            self.trainer.load(folder, manifest, request.weights_only)
            if manifest.recipe.schedule != self.recipe.schedule and not request.weights_only:
                self.trainer.restore({state.SCHEDULER_STEP: np.array(manifest.schedule["step"])})
        self.step = manifest.step
        if not request.weights_only:
            self.sampler.seek(manifest.consumed_samples)
            if self.loader:
                self.loader.load(folder, manifest)
        extra = {n: path.read_bytes().decode() for n, path in manifest.extra_files(folder).items()}
        self.journal.record("load", step=self.step, tag=tag, damage=damage, extra=extra)
        self.snapshot("loaded", tag)

    def require_same_model(self, folder: Path, manifest: Manifest) -> None:
        if parameter_shapes(manifest.recipe.model) != parameter_shapes(self.recipe.model):
            raise CheckpointError(f"{folder} holds another model: {manifest.recipe.model}")

    def load_export(self, folder: Path, manifest: Manifest, request: Load) -> None:
        problem = f"{folder.name} has only weights: load it with weights_only=True"
        require(request.weights_only, problem)
        self.backend.export_module().load(self.trainer, folder)

    def choose(self, tag: str | None) -> tuple[Path | None, list[str]]:
        """Return the checkpoint to load and any damage found. Rank 0 chooses for all ranks."""
        self.loads += 1
        if self.context.rank == 0:
            found, damage = self.store.find(tag)
            damage = [line.replace(f"{self.store.root}/", "") for line in damage]
            self.context.publish(f"load-{self.loads}", json.dumps([found and str(found), damage]))
        name, damage = json.loads(self.context.receive(f"load-{self.loads}"))
        return Path(name) if name else None, damage

    def evaluate(self) -> None:
        batch = self.sampler.held_out.share(self.context.dp_rank, self.phase.layout.dp)
        logits = self.trainer.evaluate(batch)
        shards = [] if logits is None else [Shard.whole("logits", logits)]
        self.journal.record("logits", shards, step=self.step)
        self.record_routes(held_out=True)

    def generate(self, prompts: int) -> None:
        replicas = self.phase.layout.dp
        for first in range(0, prompts, replicas):
            number = first + self.context.dp_rank
            tokens = continuations(self.trainer.generate, self.recipe, number)
            self.journal.record("tokens", step=self.step, tokens=[number, tokens])

    def snapshot(self, moment: str, tag: str = "") -> None:
        if self.phase.watch == "losses":
            return
        scalars = {**self.trainer.scalars(), state.CONSUMED: self.sampler.consumed}
        shards = [*self.trainer.tensors(), *(Shard.whole(*item) for item in scalars.items())]
        if self.recipe.model.dropout:  # without dropout nothing draws from the generators
            random_state = np.frombuffer(self.trainer.random_state(), np.uint8)
            shards.append(Shard.whole(f"rng/generator {self.context.rank}", random_state))
        self.journal.record("snapshot", shards, moment=moment, step=self.step, tag=tag)
