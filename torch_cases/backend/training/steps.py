"""Training, evaluation and generation in PyTorch."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

from sameloss.common.arrays import Array
from sameloss.common.data import Batch
from sameloss.common.recording import state
from sameloss.common.spec.recipe import LossScale, Recipe
from sameloss.common.state.keys import Kind
from sameloss.common.state.regions import Shard
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Stepped
from sameloss.torch_cases.backend import device
from sameloss.torch_cases.backend.live import shards
from sameloss.torch_cases.backend.live.tensors import local
from sameloss.torch_cases.backend.training import low_precision, model, observers, optimizer
from sameloss.torch_cases.backend.training.average import Average
from sameloss.torch_cases.backend.training.inputs import Feed, Inputs
from sameloss.torch_cases.backend.training.loss import Loss
from sameloss.torch_cases.backend.training.parallel import Parallel


class Training:
    def __init__(self, context: RankContext, recipe: Recipe, random_seed: int) -> None:
        self.context, self.recipe, layout = context, recipe, context.layout
        self.parallel = Parallel(context, recipe)
        self.stages, self.feed = self.parallel.stages, Feed(self.parallel)
        zero_group = self.parallel.meshes.data.get_group() if layout.sharding == "zero" else None
        self.by_stage = {s: optimizer.build_optimizers(s, recipe, zero_group) for s in self.stages}
        self.optimizers = [each for own in self.by_stage.values() for each in own]
        self.schedulers = [optimizer.build_scheduler(o, recipe.schedule) for o in self.optimizers]
        self.average = Average(self.stages, recipe)
        blocks = (item for stage in self.stages for item in model.blocks_of(stage).items())
        self._routed = {name: block for name, block in blocks if block.moe}
        self._routes: dict[str, Array] = {}
        self.scaler = torch.amp.GradScaler(
            self.parallel.device.type,
            LossScale.INITIAL,
            LossScale.GROWTH,
            LossScale.BACKOFF,
            LossScale.INTERVAL,
            enabled=recipe.precision == "fp16",
        )
        self.scaler.scale(torch.ones((), device=self.parallel.device))  # this initialises it
        self.loss = Loss(self.parallel)
        self.schedule = self.parallel.schedule(self._loss) if context.layout.pp > 1 else None
        self.facts = self.parallel.facts
        self.facts.update(schedule=type(self.schedule).__name__, sharding=self._sharding())
        observers.observe(self.stages[0], recipe, layout, self.facts)
        if recipe.optimizer.state_bits == 8:
            low_precision.observe_state(self.optimizers, self.facts)
        # `torch.manual_seed` takes milliseconds to note its stack for each device that is not up.
        (torch.default_generator if context.device.is_cpu else torch).manual_seed(random_seed)
        if layout.sp or (layout.tp > 1 and recipe.model.attention_dropout):
            device.start_tracker(context, self.parallel.mesh["tp"], random_seed)

    def _sharding(self) -> str:
        if hasattr(self.optimizers[0], "consolidate_state_dict"):
            return type(self.optimizers[0]).__name__
        mesh = getattr(next(self.stages[0].parameters()), "device_mesh", None)
        is_hybrid = mesh and "replicate" in mesh.mesh_dim_names
        return type(self.stages[0]).__name__ + (" on a hybrid mesh" if is_hybrid else "")

    def train(self, batch: Batch) -> Stepped:
        for stage in self.stages:
            stage.train()
        rate, scale = float(self.optimizers[0].param_groups[0]["lr"]), self.scaler.get_scale()
        with self.feed.inputs(batch) as inputs:
            losses = self._forward_and_backward(inputs)
        self.parallel.place_gradients()
        self.parallel.sum_tied_gradients()
        gradients = []
        if self._unscale():
            gradients = [part.shard() for stage in self.stages for part in shards.gradients(stage)]
            if self.recipe.clip:
                optimizer.clip_gradients(self.parallel, self.recipe.clip)
        for each, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            self._step(each, updates=bool(gradients))
            each.zero_grad()
            scheduler.step()
        self.scaler.update()
        self.average.update()
        for name, routes in self._take_routes(inputs).items():
            self._routed[name].moe.rebalance(routes, self.parallel.meshes.data)
        loss = self.feed.mean(losses) / (scale * self.loss.share) if losses else None
        return Stepped(loss, rate, gradients, optimizer.settings(self.stages, self.optimizers))

    def _step(self, each: torch.optim.Optimizer, updates: bool) -> None:
        """Step one optimizer. The first update also records which implementation Torch chose."""
        if not updates or "optimizer implementation" in self.facts:
            self.scaler.step(each)
            return
        with optimizer.KernelWatch() as watch:
            self.scaler.step(each)
        self.facts["optimizer implementation"] = watch.implementation

    def _forward_and_backward(self, inputs: Inputs) -> list[Tensor]:
        count, divisor = self.parallel.micro_batches, self.parallel.micro_batch_divisor
        stage, scale = self.stages[0], self.scaler.get_scale() * self.loss.share
        for block in self._routed.values():  # a schedule divides the gradients, and not the loss
            block.moe.loss_scale = scale / (1 if self.schedule else divisor)
        self.loss.start_batch(inputs.labels)
        losses: list[Tensor] = []
        with loss_parallel() if self.recipe.loss_parallel else nullcontext():
            if self.schedule:
                tokens, labels, extras = inputs.arguments()
                self.schedule.step(*tokens, target=labels, losses=losses, **extras)
                return losses
            for index in range(count):
                if hasattr(stage, "set_requires_gradient_sync"):
                    stage.set_requires_gradient_sync(index == count - 1)
                defers_sync = isinstance(stage, DistributedDataParallel) and index < count - 1
                with stage.no_sync() if defers_sync else nullcontext():
                    tokens, labels, extras = inputs.arguments(index, count)
                    losses.append(self._loss(stage(*tokens, **extras), labels))
                    (losses[-1] / divisor).backward()
        return losses

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.scaler.scale(self.loss.forward(logits, labels))

    def _take_routes(self, inputs: Inputs) -> dict[str, Tensor]:
        """This batch's routes. Any before them are from a pipeline's pass to find the shapes."""
        taken = {}
        for name, block in self._routed.items():
            taken[name], block.routes = torch.cat(block.routes)[-len(inputs.tokens) :], []
            whole = np.full(
                (len(inputs.tokens), self.recipe.model.length, taken[name].shape[-1]), -1
            )
            whole[:, inputs.columns] = taken[name].numpy(force=True)
            self._routes[name] = whole
        return taken

    def routes(self) -> dict[str, Array]:
        return self._routes

    def _unscale(self) -> bool:
        """Unscale, and return whether all gradients are finite. Every rank sees any overflow."""
        if not self.scaler.is_enabled():
            return True
        gradients = [
            local(p.grad) for stage in self.stages for p in stage.parameters() if p.grad is not None
        ]
        overflow = self.parallel.anyone(not all(grad.isfinite().all() for grad in gradients))
        for grad in gradients if overflow else ():
            grad.fill_(torch.inf)
        for each in self.optimizers:
            self.scaler.unscale_(each)
        return not overflow

    def evaluate(self, batch: Batch) -> Array | None:
        for stage in self.stages:
            stage.eval()
        with torch.no_grad(), self.feed.inputs(batch) as inputs:
            tokens, labels, extras = inputs.arguments()
            if self.schedule:
                logits = self.schedule.eval(*tokens, target=labels, **extras)
            else:
                logits = self.stages[0](*tokens, **extras)
            logits = None if logits is None else self.feed.whole_sequences(logits)
        self._reshard()
        self._take_routes(inputs)
        return None if logits is None else logits.float().numpy(force=True)

    def generate(self, prompt: list[int], end: int | None) -> list[int]:
        stage = self.stages[0].eval()
        # FSDP1 gathers the root's own parameters only in its `forward`, which `generate` bypasses.
        gathered = nullcontext()
        if isinstance(stage, FullyShardedDataParallel):
            gathered = stage.summon_full_params(stage, recurse=False, writeback=False)
        with torch.no_grad(), gathered:
            tokens: list[int] = self.parallel.models[0].generate(prompt, end, self.parallel.anyone)
        for block in self._routed.values():
            block.routes = []
        self._reshard()
        return tokens

    def _reshard(self) -> None:
        """FSDP2 leaves parameters gathered after a forward pass that has no backward pass."""
        for stage in self.stages:
            for module in stage.modules():
                if hasattr(module, "reshard"):
                    module.reshard()

    def _local_shards(self, with_optimizers: bool = True) -> Iterator[shards.LocalShard]:
        for stage, own in self.by_stage.items():
            optimizers = own if with_optimizers else []
            yield from shards.training_state(stage, optimizers, self.average.tensors, self.recipe)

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
        for stage, own in self.by_stage.items():
            for each in own:
                optimizer.allocate_state(stage, each, self.recipe)

    def restore(self, saved: Mapping[str, Array]) -> None:
        keys = set(saved)
        if has_optimizer := any(state.kind_of(key) is Kind.OPTIMIZER for key in keys):
            self.allocate_state()
        for key, region, tensor in self._local_shards(has_optimizer):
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
