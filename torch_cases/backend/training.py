"""Training, evaluation and generation in PyTorch."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel

from sameloss.common.arrays import Array
from sameloss.common.data import Batch
from sameloss.common.recording import state
from sameloss.common.recording.shards import Shard
from sameloss.common.spec.recipe import LossScale, Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Stepped
from sameloss.torch_cases.backend import device, local_shards, model, optimizer
from sameloss.torch_cases.backend.parallel import TYPES, Parallel, local


class Training:
    def __init__(self, context: RankContext, recipe: Recipe, random_seed: int) -> None:
        self.context, self.recipe = context, recipe
        self.parallel = Parallel(context, recipe)
        self.stages = self.parallel.stages
        self.optimizers = [optimizer.build_optimizer(stage, recipe) for stage in self.stages]
        self.schedulers = [optimizer.build_scheduler(o, recipe.schedule) for o in self.optimizers]
        self.scaler = torch.amp.GradScaler(
            self.parallel.device.type,
            LossScale.INITIAL,
            LossScale.GROWTH,
            LossScale.BACKOFF,
            LossScale.INTERVAL,
            enabled=recipe.precision == "fp16",
        )
        self.scaler.scale(torch.ones((), device=self.parallel.device))  # this initialises it
        self.schedule = self.parallel.schedule(self._loss) if context.layout.pp > 1 else None
        self.facts = {
            "schedule": type(self.schedule).__name__,
            "sharding": type(self.stages[0]).__name__,
        }
        if recipe.precision != "fp32":
            self._observe_precision()
        if recipe.recompute:
            self._observe_recomputation()
        torch.manual_seed(random_seed)

    def _observe_recomputation(self) -> None:
        def note(*_: object) -> None:
            if torch._C._current_graph_task_id() >= 0:  # within a backward pass
                self.facts["backward pass"] = "one that recomputes"

        self.facts["backward pass"] = "a plain one"
        self._first_block().qkv.register_forward_pre_hook(note)

    def _first_block(self) -> model.Block:
        return next(each for each in self.stages[0].modules() if isinstance(each, model.Block))

    def _observe_precision(self) -> None:
        names = {dtype: name for name, dtype in TYPES.items()}
        self._first_block().qkv.register_forward_hook(
            lambda _, __, output: self.facts.update(precision=names.get(output.dtype, "fp32"))
        )

    def train(self, batch: Batch) -> Stepped:
        for stage in self.stages:
            stage.train()
        rate, scale = self.optimizers[0].param_groups[0]["lr"], self.scaler.get_scale()
        losses = self._forward_and_backward(batch)
        self.parallel.sum_tied_gradients()
        gradients = []
        if self._unscale():
            gradients = [
                part.shard() for stage in self.stages for part in local_shards.gradients(stage)
            ]
            if self.recipe.clip:
                optimizer.clip_gradients(self.parallel, self.recipe.clip)
        for each, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            self._step(each, updates=bool(gradients))
            each.zero_grad()
            scheduler.step()
        self.scaler.update()
        loss = sum(loss.item() for loss in losses) / len(losses) / scale if losses else None
        return Stepped(loss, rate, gradients, optimizer.settings(self.stages, self.optimizers))

    def _step(self, each: torch.optim.Optimizer, updates: bool) -> None:
        """Step one optimizer. The first update also records which implementation Torch chose."""
        if not updates or "optimizer implementation" in self.facts:
            self.scaler.step(each)
            return
        with optimizer.KernelWatch() as watch:
            self.scaler.step(each)
        self.facts["optimizer implementation"] = watch.implementation

    def _forward_and_backward(self, batch: Batch) -> list[Tensor]:
        losses: list[Tensor] = []
        if self.schedule:
            tokens, labels, extras = self._inputs(batch)
            self.schedule.step(*tokens, target=labels, losses=losses, **extras)
            return losses
        count, stage = self.recipe.data.micro_batches(self.context.layout.dp), self.stages[0]
        for index in range(count):
            if hasattr(stage, "set_requires_gradient_sync"):
                stage.set_requires_gradient_sync(index == count - 1)
            tokens, labels, extras = self._inputs(batch.share(index, count))
            losses.append(self._loss(stage(*tokens, **extras), labels))
            (losses[-1] / count).backward()
        return losses

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.scaler.scale(model.cross_entropy(logits, labels))

    def _unscale(self) -> bool:
        """Unscale, and return whether all gradients are finite. Every rank sees any overflow."""
        if not self.scaler.is_enabled():
            return True
        by_stage = [
            [local(p.grad) for p in stage.parameters() if p.grad is not None]
            for stage in self.stages
        ]
        finite = all(grad.isfinite().all() for gradients in by_stage for grad in gradients)
        overflow = self.parallel.anyone(not finite)
        for gradients, each in zip(by_stage, self.optimizers, strict=True):
            for grad in gradients if overflow else ():
                grad.fill_(torch.inf)
            self.scaler.unscale_(each)
        return not overflow

    def _inputs(self, batch: Batch) -> tuple[list[Tensor], Tensor | None, dict[str, Any]]:
        def put(values: Array) -> Tensor:
            return torch.tensor(values, device=self.parallel.device)

        extras = {"positions": batch.positions, "mask": batch.mask}
        return (
            [put(batch.tokens)] if self.stages[0].is_first else [],
            put(batch.labels) if self.stages[-1].is_last else None,
            {name: put(values) for name, values in extras.items() if values is not None},
        )

    def evaluate(self, batch: Batch) -> Array | None:
        tokens, labels, extras = self._inputs(batch)
        for stage in self.stages:
            stage.eval()
        with torch.no_grad():
            if self.schedule:
                logits = self.schedule.eval(*tokens, target=labels, **extras)
            else:
                logits = self.stages[0](*tokens, **extras)
        self._reshard()
        return None if logits is None else logits.float().numpy(force=True)

    def generate(self, prompt: list[int], end: int | None) -> list[int]:
        stage = self.stages[0].eval()
        # FSDP1 gathers the root's own parameters only in its `forward`, which `generate` bypasses.
        gathered = nullcontext()
        if isinstance(stage, FullyShardedDataParallel):
            gathered = stage.summon_full_params(stage, recurse=False, writeback=False)
        with torch.no_grad(), gathered:
            tokens: list[int] = stage.generate(prompt, end, self.parallel.anyone)
        self._reshard()
        return tokens

    def _reshard(self) -> None:
        """FSDP2 leaves parameters gathered after a forward pass that has no backward pass."""
        for stage in self.stages:
            for module in stage.modules():
                if hasattr(module, "reshard"):
                    module.reshard()

    def _local_shards(self) -> Iterator[local_shards.LocalShard]:
        for stage, each in zip(self.stages, self.optimizers, strict=True):
            yield from local_shards.training_state(stage, each, self.recipe)

    def routes(self) -> dict[str, Array]:
        return {}

    def tensors(self) -> list[Shard]:
        return [part.shard() for part in self._local_shards()]

    def scalars(self) -> dict[str, float]:
        found = {state.SCHEDULER_STEP: self.schedulers[0].last_epoch}
        if scaler := self.scaler.state_dict():
            found |= {state.SCALE: scaler["scale"], state.GOOD_STEPS: scaler["_growth_tracker"]}
        return found

    def random_state(self) -> bytes:
        return bytes(device.random_state(self.context).numpy())

    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def allocate_state(self) -> None:
        for stage, each in zip(self.stages, self.optimizers, strict=True):
            optimizer.allocate_state(stage, each, self.recipe)

    def restore(self, saved: Mapping[str, Array]) -> None:
        keys = set(saved)
        if any(state.kind_of(key) == "optimizer" for key in keys):
            self.allocate_state()
        for key, region, tensor in self._local_shards():
            if key in keys:
                tensor.copy_(torch.from_numpy(region.cut(saved[key])).reshape(tensor.shape))
        if state.SCHEDULER_STEP in keys:
            spec, done = self.recipe.schedule, int(saved[state.SCHEDULER_STEP])
            self.schedulers = [optimizer.build_scheduler(o, spec, done) for o in self.optimizers]
        if state.SCALE in keys:
            values = {
                "scale": float(saved[state.SCALE]),
                "_growth_tracker": int(saved[state.GOOD_STEPS]),
            }
            self.scaler.load_state_dict(self.scaler.state_dict() | values)
