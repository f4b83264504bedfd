"""Trains one of paddleformers' own models, by its own parallel classes, loss and checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import fleet

from sameloss.common.arrays import Array
from sameloss.common.checkpoint import huggingface
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import IGNORED, Batch
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.spec.phase import Save
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.places import Places
from sameloss.common.state.regions import Shard
from sameloss.common.state.slots import ACCUMULATORS, POWERS, steps_of
from sameloss.paddle_cases.backend.library import classes, workarounds
from sameloss.paddle_cases.backend.live import optimizers
from sameloss.paddle_cases.backend.training import optimizer, rank_state
from sameloss.paddle_cases.backend.training.parallel import grid
from sameloss.paddle_cases.backend.training.workarounds import (
    count_tied_weight_once,
    make_state_to_load_into,
)
from sameloss.suite.backend import libraries
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Saving, Stepped

WEIGHTS, MOMENTS = "model_state", "optimizer_state"


class Trainer:
    """`inner` is Paddle's plain optimizer. `wrapper` and `optimizer` are fleet's wrappers."""

    def __init__(self, context: RankContext, recipe: Recipe, published: Path) -> None:
        self.context, self.recipe, layout = context, recipe, context.layout
        self.micro_batches = recipe.data.micro_batches(layout.dp)
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = grid(layout) | {"mp_configs": {"need_broadcast_data": False}}
        strategy.pipeline_configs = {
            "accumulate_steps": self.micro_batches,
            "micro_batch_size": recipe.data.batch // layout.dp // self.micro_batches,
        }
        fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
        self.open(published)
        live = {name: tensor.numpy() for name, tensor in self._held().items()}
        self.places = Places(huggingface.weights(published), live)
        self.strays = self.places.strays & self._trained().keys()
        axes = {
            "tp": any(getattr(each, "is_distributed", False) for each in self.model.parameters()),
            "pp": hasattr(self.wrapper, "train_batch"),
            "sharding": hasattr(getattr(self.optimizer, "_inner_opt", None), "_param2rank"),
        }
        self.facts = {libraries.SPLIT: libraries.split(**axes)}

    def open(self, folder: Path) -> None:
        """Build the model from a folder, with a new optimizer."""
        self.model = classes.from_pretrained(folder, self.recipe.model.family, self.context)
        self.model.train()
        self.scheduler = optimizer.build_scheduler(self.recipe.schedule)
        self.wrapper, self.inner = self.model, self._build_optimizer()
        self.optimizer, self.has_state = self.inner, False
        self._observe_gradients()
        for layer in getattr(self.model, "shared_layers", {}).values() if self.recipe.clip else ():
            count_tied_weight_once(layer.embedding_weight, self.context.pp_rank == 0)
        if self.context.layout.sharding:
            workarounds.make_gradients_contiguous(self._trained().values())
        if self.context.layout.world > 1:
            self.wrapper = fleet.distributed_model(self.model)
            self.optimizer = fleet.distributed_optimizer(self.inner)

    def _build_optimizer(self) -> Any:
        spec, clip = self.recipe.optimizer, self.recipe.clip
        options = {
            "learning_rate": self.scheduler,
            "parameters": list(self._trained().values()),
            "weight_decay": float(spec.weight_decay),
            "grad_clip": clip and paddle.nn.ClipGradByGlobalNorm(clip),
        }
        if spec.kind == "sgd":
            return paddle.optimizer.SGD(**options)
        beta1, beta2 = spec.betas
        return paddle.optimizer.AdamW(beta1=beta1, beta2=beta2, epsilon=spec.epsilon, **options)

    def _observe_gradients(self) -> None:
        """Capture the gradients inside the step, where fleet has reduced but not clipped them."""
        apply, names = self.inner._apply_optimize, {p.name: n for n, p in self._trained().items()}

        def observed(*arguments: Any, params_grads: Any, **options: Any) -> Any:
            for parameter, gradient in params_grads:
                name = names[parameter.name]
                self._gradients += self.places.shards(name, gradient.numpy(), state.gradient_key)
            return apply(*arguments, params_grads=params_grads, **options)

        self.inner._apply_optimize = observed

    def _held(self) -> dict[str, Tensor]:
        return dict([*self.model.named_parameters(), *self.model.named_buffers()])

    def _trained(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.model.named_parameters() if each.trainable}

    def train(self, batch: Batch) -> Stepped:
        self._gradients: list[Shard] = []
        rate, tokens = self.inner.get_lr(), paddle.to_tensor(batch.tokens)
        # Transformers shifts the labels itself, and so has none for the last position.
        last = np.full_like(batch.labels[:, -1:], IGNORED)
        labels = paddle.to_tensor(np.concatenate([batch.labels[:, :-1], last], 1))
        if self.context.layout.pp > 1:
            right = workarounds.for_the_pipes_loss(labels, self.recipe.model.family)
            inputs = [workarounds.with_causal_mask(tokens), right]
            loss = self.wrapper.train_batch(inputs, self.optimizer, self.scheduler).item()
        else:
            loss = self._accumulate_and_step(tokens, labels)
        self.has_state = True
        return Stepped(loss, rate, self._gradients)

    def _accumulate_and_step(self, tokens: Tensor, labels: Tensor) -> float:
        count, total = self.micro_batches, 0.0
        for index, (own, right) in enumerate(
            zip(tokens.chunk(count), labels.chunk(count), strict=True)
        ):
            defers_sync = isinstance(self.wrapper, paddle.DataParallel) and index < count - 1
            with self.wrapper.no_sync() if defers_sync else nullcontext():
                output = self.wrapper(
                    input_ids=own, labels=right, use_cache=False, return_dict=True
                )
                loss = output[0]
                (loss / count).backward()
            total += loss.item() / count
        self.optimizer.step()
        self.optimizer.clear_grad()
        self.scheduler.step()
        return total

    def _allocate_state(self) -> None:
        if not self.has_state:
            optimizer.allocate_state(self.inner, optimizers.parameters(self.inner))
            self.has_state = True

    def tensors(self) -> Iterator[Shard]:
        self._allocate_state()
        for name, tensor in self._held().items():
            yield from self.places.shards(name, tensor.numpy(), state.parameter_key)
            held = optimizers.slots(self.inner, tensor).accumulators
            for slot, accumulator in ACCUMULATORS.items():
                if accumulator in held:
                    key = partial(state.optimizer_key, slot=slot)
                    yield from self.places.shards(name, held[accumulator].numpy(), key)
            if POWERS[0] in held:
                steps = steps_of(tuple(held[p].item() for p in POWERS), self.recipe.optimizer.betas)
                for each in self.places.names(name):
                    yield Shard.whole(state.optimizer_key(each, STEP), steps)

    def scalars(self) -> dict[str, float]:
        return {state.SCHEDULER_STEP: self.scheduler.last_epoch}

    def restore(self, saved: Mapping[str, Array]) -> None:
        if weights := state.weights_in(saved):
            for name, tensor in self._held().items():
                tensor.set_value(self.places.filled(name, tensor.numpy(), weights))
        if state.SCHEDULER_STEP in saved:
            optimizer.seek(self.scheduler, self.recipe.schedule, int(saved[state.SCHEDULER_STEP]))

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(str(folder), is_main_process=self.context.rank == 0)

    def _flex_states(self) -> dict[str, dict[str, Any]]:
        """The state, by the folder in which paddleformers' Trainer keeps it."""
        states = {WEIGHTS: self.model.sharded_state_dict()}
        if self.recipe.optimizer.kind != "sgd":
            states[MOMENTS] = self.optimizer.sharded_state_dict(states[WEIGHTS])
        return states

    def save(self, folder: Path, request: Save) -> Saving:
        self._allocate_state()
        for name, held in self._flex_states().items():
            dist.save_state_dict(held, str(folder / name))
        rank_state.save(folder, self.context, scheduler=self.scheduler.state_dict())
        return Saving("paddleformers")

    def load(self, folder: Path, manifest: Manifest, weights_only: bool) -> None:
        if self.recipe.optimizer.kind != "sgd" and not self.has_state:
            make_state_to_load_into(self._allocate_state)
        move = self.model, manifest.layout, self.context.layout
        for name, held in self._flex_states().items():
            statements = workarounds.fusing_again(*move)
            if name == MOMENTS:
                statements += workarounds.naming_tied_moments(*move)
            aoa = {"aoa_statements": statements} if statements else None
            dist.load_state_dict(held, str(folder / name), aoa_config=aoa)
        self.scheduler.set_state_dict(rank_state.load(folder, self.context, manifest)["scheduler"])


def build(context: RankContext, recipe: Recipe, published: Path) -> Trainer:
    return Trainer(context, recipe, published)


def warm_up(families: list[str]) -> None:
    """Import these families' modules."""
    for family in families:
        classes.module_of(family)
