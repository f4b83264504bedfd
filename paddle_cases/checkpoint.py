"""Saving and loading: a pipeline's own layer files (`fleet`), or the flex checkpoint (`flex`)."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import paddle
import paddle.distributed as dist

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import require
from sameloss.common.phase import Save
from sameloss.paddle_cases import device, model, naming, workarounds
from sameloss.paddle_cases.backend import BACKEND
from sameloss.paddle_cases.holdings import Holding
from sameloss.suite.worker.trainer import Saving

if TYPE_CHECKING:
    from sameloss.paddle_cases.trainer import Trainer


def save(trainer: Trainer, folder: Path, request: Save) -> Saving:
    scaler = trainer.scaler.state_dict() if trainer.scaler else {}
    small = {
        "scheduler": trainer.scheduler.state_dict(),
        "scaler": scaler,
        "rng": [device.generator_state(trainer.place)],
    }
    if flex := BACKEND.saves_flex(trainer.place.layout, request):
        state = {key: each for key, (each, _) in flex_state(trainer, weights_only=False).items()}
        if request.background:
            workarounds.copy_what_is_on_the_host(state.values())
        dist.save_state_dict(state, str(folder), async_save=request.background)
    else:
        save_fleet(trainer, folder)
    paddle.save(small, str(folder / f"rank-{trainer.place.rank}.pdstates"))
    kind = "flex" if flex else "fleet"
    return Saving(kind, wait_for_writer) if request.background else Saving(kind)


def wait_for_writer() -> None:
    from paddle.distributed.flex_checkpoint.dcp.save_state_dict import async_save_queue

    while async_save_queue:
        writer = async_save_queue.pop()
        writer.join()
        if writer.exitcode:  # which Paddle's own wait does not look at
            raise OSError(f"the process that writes the checkpoint ended with {writer.exitcode}")


def load(trainer: Trainer, folder: Path, manifest: Manifest, weights_only: bool) -> None:
    layout = trainer.place.layout
    if manifest.kind == "fleet":
        require(
            manifest.layout == layout,
            f"only {manifest.layout} can load this: save it as reshardable",
        )
        load_fleet(trainer, folder, weights_only)
    else:
        load_flex(trainer, folder, weights_only)
    if weights_only:
        return
    same_ranks = str(manifest.layout) == str(layout)
    small = paddle.load(str(folder / f"rank-{trainer.place.rank if same_ranks else 0}.pdstates"))
    load_scheduler(trainer, small["scheduler"])
    if trainer.scaler:
        load_scaler(trainer, small["scaler"])
    if same_ranks:  # a generator belongs to its rank
        load_random_state(trainer, small["rng"])


def load_scheduler(trainer: Trainer, saved: dict[str, Any]) -> None:
    trainer.scheduler.set_state_dict(saved)


def load_scaler(trainer: Trainer, saved: dict[str, Any]) -> None:
    trainer.scaler.load_state_dict(saved)


def load_random_state(trainer: Trainer, saved: list[Any]) -> None:
    device.set_generator_state(trainer.place, saved[0])


def save_fleet(trainer: Trainer, folder: Path) -> None:
    """The files name tensors by auto-numbered names, so an index says what each one is."""
    trainer.parallel.layers.save_state_dict(str(folder))
    stem, index = f"rank-{trainer.place.rank}", {}
    optimizer_state = trainer.optimizer.state_dict()
    optimizer_state.pop("LR_Scheduler")  # saved once, for both formats
    paddle.save(optimizer_state, str(folder / f"{stem}.pdopt"))
    for name in trainer.holdings.parameters:
        for accumulator, each in trainer.holdings.of(trainer.inner, name).items():
            index[each.tensor.name] = {
                "key": naming.flex_key(name, accumulator),
                **asdict(each.region),
            }
    layers, (shard, _, replica) = trainer.parallel.layers, trainer.place.position
    edges = layers.segment_parts
    own = range(trainer.place.position.stage, len(edges) - 1, trainer.place.layout.pp)
    patterns = (f"layer_{n:02}-*tensor_{shard:02}-*" for p in own for n in range(*edges[p : p + 2]))
    files = [f"{stem}.pdopt", *(path.name for each in patterns for path in folder.glob(each))]
    if replica == 0:  # the others hold copies
        (folder / f"{stem}.index.json").write_text(json.dumps({"files": files, "tensors": index}))


def load_fleet(trainer: Trainer, folder: Path, weights_only: bool) -> None:
    trainer.parallel.layers.set_state_dir(str(folder))
    if not weights_only:
        saved = paddle.load(str(folder / f"rank-{trainer.place.rank}.pdopt"))
        load_optimizer(trainer, saved | {"LR_Scheduler": trainer.scheduler.state_dict()})


def load_optimizer(trainer: Trainer, saved: dict[str, Any]) -> None:
    trainer.optimizer.set_state_dict(saved)


def load_flex(trainer: Trainer, folder: Path, weights_only: bool) -> None:
    state = flex_state(trainer, weights_only)
    dist.load_state_dict({key: weight for key, (weight, _) in state.items()}, str(folder))
    for weight, holding in state.values():
        if weight.local_tensor is not holding.tensor:
            holding.write(weight.local_tensor.astype("float32").numpy())


def flex_state(trainer: Trainer, weights_only: bool) -> dict[str, tuple[Any, Holding]]:
    """Each tensor as the flex checkpoint describes it, under a name that no layout changes."""
    described: dict[str, Any] = {}
    if trainer.place.layout.sharding != "stage3":  # whose layers hold no data between steps
        for prefix, layer in model.canonical_layers(trainer.parallel.layers):
            described |= layer.sharded_state_dict(prefix)
        if isinstance(trainer.inner, paddle.optimizer.AdamW) and not weights_only:
            described |= trainer.inner.sharded_state_dict(described)
    found = {}
    for name in trainer.holdings.parameters:
        for accumulator, each in trainer.holdings.of(trainer.inner, name).items():
            if each.region.size and (not weights_only or accumulator in (None, naming.MASTER)):
                key = naming.flex_key(name, accumulator)
                weight = described.get(key)
                # Paddle describes only AdamW's state, and would keep the vocabulary's padding.
                if weight is None or tuple(weight.global_shape) != each.region.whole:
                    weight = _describe(key, each)
                found[key] = weight, each
    return found


def _describe(key: str, holding: Holding) -> Any:
    region = holding.region
    tensor = paddle.to_tensor(holding.read()).astype(holding.tensor.dtype)
    flat = region.flat and slice(*region.flat)
    return dist.ShardedWeight(
        key, tensor, region.box, region.whole, region.offset, bool(flat), flat
    )
