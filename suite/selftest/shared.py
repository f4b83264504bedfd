"""Faults that are planted alike in both frameworks. Each gets the phase that it is planted in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import IGNORED, Batch
from sameloss.common.models import parameter_shapes
from sameloss.common.models.decoder import EMBEDDING
from sameloss.common.recording import state
from sameloss.common.spec.phase import Phase
from sameloss.suite.backend.trainer import Saving
from sameloss.suite.selftest.planting import after, instead, skip

LOOP = "sameloss.suite.worker.loop:Loop"
SAMPLER = "sameloss.common.data:Sampler"
CHECKPOINT = "sameloss.common.checkpoint"


def _ours(phase: Phase, target: str) -> str:
    return f"sameloss.{phase.framework}_cases.backend.training.{target}"


def _on_portable_load(part: str, change: Callable[[Array], Array]) -> None:
    def read(original: Any, *arguments: Any) -> dict[str, Array]:
        saved = original(*arguments).items()
        return {key: change(value) if part in key and value.ndim else value for key, value in saved}

    instead(f"{CHECKPOINT}.portable:read", read)


def _by_kind_not_by_head(rows: Array, heads: int) -> Array:
    return rows.reshape(3, heads, -1).swapaxes(0, 1).reshape(rows.shape)


def step_counts(phase: Phase, count: int) -> dict[str, Array]:
    names = parameter_shapes(phase.recipe.model)
    return {state.optimizer_key(name, "step"): np.array(count) for name in names}


def data_starts_over(phase: Phase) -> None:
    skip(f"{SAMPLER}.seek")


def data_off_by_one_batch(phase: Phase) -> None:
    batch = phase.recipe.data.batch
    instead(f"{SAMPLER}.seek", lambda seek, sampler, consumed: seek(sampler, consumed - batch))


def data_counted_per_replica(phase: Phase) -> None:
    """Count the data position per replica, which is wrong once their number changes."""
    saved_by, loaded_by = phase.chain[0].layout.dp, phase.layout.dp
    instead(f"{SAMPLER}.seek", lambda seek, sampler, at: seek(sampler, at // saved_by * loaded_by))


def shuffle_forgets_its_epoch(phase: Phase) -> None:
    def note(sampler: Any, consumed: int) -> None:
        lost = consumed // phase.recipe.data.samples
        instead(f"{SAMPLER}.order", lambda order, sampler, epoch: order(sampler, epoch - lost))

    after(f"{SAMPLER}.seek", note)


def position_counted_from_the_restart(phase: Phase) -> None:
    starts = [0]

    def manifest(original: Any, *arguments: Any) -> Manifest:
        right: Manifest = original(*arguments)
        return replace(right, consumed_samples=right.consumed_samples - starts[-1])

    after(f"{SAMPLER}.seek", lambda _, consumed: starts.append(consumed))
    instead(f"{LOOP}.manifest", manifest)


def scheduler_saved_as_it_was_loaded(phase: Phase) -> None:
    loaded: list[dict[str, float]] = []

    def save(original: Any, trainer: Any, *arguments: Any) -> Any:
        live = trainer.scalars()
        trainer.restore(loaded[-1] if loaded else {})
        saving = original(trainer, *arguments)
        trainer.restore(live if loaded else {})
        return saving

    after(
        _ours(phase, "trainer:Trainer.load"), lambda trainer, *_: loaded.append(trainer.scalars())
    )
    instead(_ours(phase, "trainer:Trainer.save"), save)


def square_matrices_not_transposed(phase: Phase) -> None:
    """The converter guesses from a matrix's shape whether to transpose it."""
    target = f"{CHECKPOINT}.formats.paddle_state:is_transposed"
    instead(target, lambda is_transposed, row: is_transposed(row) and ".out." not in row.name)


def beta_power_one_short(phase: Phase) -> None:
    """Torch's step count t becomes Paddle's beta ** t, where it needs beta ** (t + 1)."""

    def read(original: Any, folder: Any, manifest: Manifest) -> dict[str, Array]:
        return {**original(folder, manifest), **step_counts(phase, manifest.step - 1)}

    instead(f"{CHECKPOINT}.portable:read", read)


def gelu_of_the_other_kind(phase: Phase) -> None:
    instead(f"{phase.framework}.nn.functional:gelu", lambda gelu, x, approximate: gelu(x))


def decay_reaches_every_vector(phase: Phase) -> None:
    instead("sameloss.common.spec.recipe:Optimizer.decay", lambda _, spec, name: spec.weight_decay)


def background_save_sees_the_next_step(phase: Phase) -> None:
    """The writer gets the live state, and reads it later."""

    def save(original: Any, trainer: Any, folder: Any, request: Any) -> Any:
        if not request.background:
            return original(trainer, folder, request)
        later = replace(request, background=False, reshardable=True)
        kind = {"torch": "dcp", "paddle": "flex"}[str(phase.framework)]
        return Saving(kind, lambda: original(trainer, folder, later))

    instead(_ours(phase, "trainer:Trainer.save"), save)


def newest_folder_taken_unchecked(phase: Phase) -> None:
    def find(_: Any, store: Any, tag: str | None) -> Any:
        return max(store.root.glob("*step-*"), key=lambda folder: folder.name.lstrip(".")), []

    instead(f"{CHECKPOINT}.store:Store.find", find)


def checksums_not_verified(phase: Phase) -> None:
    instead(f"{CHECKPOINT}.manifest:Manifest.verify", lambda _, each, at: each.check_sizes(at))


def pruning_counts_damaged_ones(phase: Phase) -> None:
    def prune(original: Any, store: Any, keep: int) -> None:
        store.find = lambda tag: (store.root / tag, [])
        original(store, keep)
        del store.find

    instead(f"{CHECKPOINT}.store:Store.prune", prune)


def leftover_vocabulary_dropped(phase: Phase) -> None:
    kept = phase.recipe.model.vocabulary // phase.layout.tp * phase.layout.tp
    _on_portable_load(EMBEDDING, lambda table: table * (np.arange(len(table)) < kept)[:, None])


def qkv_split_as_one_block(phase: Phase) -> None:
    _on_portable_load(".qkv.", lambda rows: _by_kind_not_by_head(rows, phase.layout.tp))


def qkv_reordered_twice_in_a_merge(phase: Phase) -> None:
    def write(original: Any, folder: Any, manifest: Manifest, tensor: Any, extra: Any) -> None:
        def reordered(key: str) -> Array:
            values: Array = tensor(key)
            fused = ".qkv." in key and values.ndim
            return _by_kind_not_by_head(values, manifest.recipe.model.heads) if fused else values

        original(folder, manifest, reordered, extra)

    instead(f"{CHECKPOINT}.portable:write", write)


def step_count_reset(phase: Phase) -> None:
    after(
        _ours(phase, "trainer:Trainer.load"),
        lambda trainer, *_: trainer.restore(step_counts(phase, 0)),
    )


def shards_sorted_as_text(phase: Phase) -> None:
    def read(original: Any, tensor: Any) -> Any:
        shards = sorted(tensor.shards, key=lambda shard: shard.region.offset)
        if len({shard.region.shape for shard in shards}) == 1:
            as_text = (shards[number] for number in sorted(range(len(shards)), key=str))
            shards = [replace(a, array=b.array) for a, b in zip(shards, as_text, strict=True)]
        return original(replace(tensor, shards=shards))

    instead(f"{CHECKPOINT}.formats.contents:StoredTensor.read", read)


def scaler_growth_reset_by_loading(phase: Phase) -> None:
    def reset(trainer: Any, *_: object) -> None:
        trainer.restore({state.SCALE: trainer.scalars()[state.SCALE], state.GOOD_STEPS: 0})

    if phase.recipe.precision == "fp16":
        after(_ours(phase, "trainer:Trainer.load"), reset)


def scaler_not_restored(phase: Phase) -> None:
    skip(_ours(phase, "checkpoint:load_scaler"))


def scheduler_not_restored(phase: Phase) -> None:
    skip(_ours(phase, "checkpoint:load_scheduler"))


def ranks_stop_generating_alone(phase: Phase) -> None:
    """A rank that is done waits for the others' text, while they wait for it in a collective."""
    instead(_ours(phase, "parallel:Parallel.anyone"), lambda _, __, own: own)
    after(_ours(phase, "trainer:Trainer.generate"), lambda own, *_: own.context.meet("generated"))


def loader_state_not_restored(phase: Phase) -> None:
    skip(_ours(phase, "loader:Loader.load"))


def mean_of_means_by_micro_batch(phase: Phase) -> None:
    """Each micro-batch is divided by its own labels, and then all of them weigh the same."""
    count = phase.recipe.data.micro_batches(phase.layout.dp)

    def forward(original: Any, loss: Any, logits: Any, labels: Any) -> Any:
        loss.label_count = count * max(1, (labels != IGNORED).sum().item())
        return original(loss, logits, labels)

    instead(_ours(phase, "loss:Loss.forward"), forward)


def mean_of_means_in_a_pipeline(phase: Phase) -> None:
    """The same where the framework's schedule calls the loss."""
    mean_of_means_by_micro_batch(phase)


def _counts_only_its_own_labels(phase: Phase, ranks: int) -> None:
    instead(_ours(phase, "loss:Loss.sum_over_ranks"), lambda _, __, own: ranks * max(1, own))


def mean_of_means_by_replica(phase: Phase) -> None:
    _counts_only_its_own_labels(phase, phase.layout.dp)


def mean_of_means_by_cp_rank(phase: Phase) -> None:
    _counts_only_its_own_labels(phase, phase.layout.cp)


def mean_of_means_by_ep_rank(phase: Phase) -> None:
    _counts_only_its_own_labels(phase, phase.layout.ep)


def ignored_labels_counted(phase: Phase) -> None:
    tokens = phase.recipe.data.batch * phase.recipe.model.length
    instead(_ours(phase, "loss:Loss.sum_over_ranks"), lambda *_: tokens)


def _on_packed_batches(phase: Phase, change: Callable[[Any], Batch]) -> None:
    if phase.recipe.data.packed:
        target = _ours(phase, "trainer:Trainer.train")
        instead(target, lambda train, trainer, batch: train(trainer, change(batch)))


def attention_crosses_documents(phase: Phase) -> None:
    _on_packed_batches(phase, lambda batch: replace(batch, mask=np.ones_like(batch.mask)))


def positions_do_not_restart(phase: Phase) -> None:
    _on_packed_batches(
        phase, lambda batch: replace(batch, positions=np.indices(batch.tokens.shape)[1])
    )
