"""Training, evaluation and generation in PaddlePaddle."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from sameloss.common.arrays import Array
from sameloss.common.data import Batch
from sameloss.common.generation import greedy
from sameloss.common.recording import state
from sameloss.common.spec.recipe import LossScale, Recipe
from sameloss.common.state.keys import Kind
from sameloss.common.state.regions import Shard
from sameloss.paddle_cases.backend import device, sharding_of
from sameloss.paddle_cases.backend.device import TYPES
from sameloss.paddle_cases.backend.live import optimizers
from sameloss.paddle_cases.backend.live.adapters.sharding import ranges_of
from sameloss.paddle_cases.backend.live.shards import LocalShards
from sameloss.paddle_cases.backend.training import (
    freezing,
    model,
    optimizer,
    stage1_v2,
    tracker,
    workarounds,
)
from sameloss.paddle_cases.backend.training.average import Average
from sameloss.paddle_cases.backend.training.parallel import Parallel
from sameloss.paddle_cases.backend.training.router import Routers
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Stepped
from sameloss.suite.worker.workarounds import unproven


class Training:
    """Trains on one rank. `inner` is Paddle's plain optimizer; `optimizer` is fleet's wrapper."""

    def __init__(self, context: RankContext, recipe: Recipe, random_seed: int) -> None:
        self.context, self.recipe = context, recipe
        self.parallel = Parallel(context, recipe)
        if recipe.precision in TYPES:
            device.require_precision(context, recipe.precision)
            paddle.amp.decorate(self.parallel.layers, level="O2", dtype=TYPES[recipe.precision])
            freezing.keep_unrounded(self.parallel.layers, TYPES[recipe.precision])
        self.split = self.parallel.split
        self.routers = Routers(self.parallel.layers, recipe.model, self.split)
        self.local_shards = LocalShards(
            model.canonical_layers(self.parallel.layers), context, recipe
        )
        self.scheduler = optimizer.build_scheduler(recipe.schedule)
        self.inner = optimizer.build_optimizer(
            self.local_shards.parameters, recipe, self.scheduler, bool(sharding_of(context.layout))
        )
        self._gradients: list[Shard] = []
        self._observe_gradients()
        scaler = None
        if recipe.precision == "fp16":
            workarounds.let_the_scaler_print()
            scaler = paddle.amp.GradScaler(
                True, LossScale.INITIAL, LossScale.GROWTH, LossScale.BACKOFF, LossScale.INTERVAL, 1
            )
        self.model, self.optimizer, self.scaler = self.parallel.wrap(self.inner, scaler)
        self.has_state = False
        sharder = getattr(self.optimizer, "_inner_opt", self.model)
        self.facts = {"schedule": type(self.model).__name__, "sharding": type(sharder).__name__}
        self.slices = stage1_v2.Slices(sharder) if stage1_v2.is_used(context.layout) else None
        if self.slices:
            workarounds.make_slices_early(sharder, context.layout)
            self.local_shards.ranges = ranges_of(sharder)
            self.facts["sharding"] = self.slices.describe(has_stepped=False)
        if recipe.precision in TYPES:  # create the masters now, to hold unrounded fp32 weights
            optimizer.allocate_masters(self.inner, self._owned_parameters())
        self.average = Average(self.local_shards, self.inner, recipe)
        self._observe_implementation()
        self._observe_splits()
        if recipe.precision in TYPES:
            self._observe_precision()
        if recipe.compile:
            self._compile()
        if recipe.recompute:
            self._observe_recomputation()
        self.uses_tracker = tracker.is_used(context, recipe.model)
        if self.uses_tracker:
            tracker.seed(context, random_seed)
        paddle.seed(random_seed)

    def _compile(self) -> None:
        """With `full_graph`, what cannot be compiled is an error and does not run eagerly."""
        unproven("CINN's kernels, since the blocks are compiled by to_static with backend=None")
        for block in self.parallel.layers.sublayers():
            if isinstance(block, model.Block):
                block.body = paddle.jit.to_static(block.body, backend=None, full_graph=True)

        def note_mode(*_: object) -> None:
            eager = paddle.in_dynamic_mode()
            self.facts["forward pass"] = "an eager one" if eager else "a compiled one"

        self._first_block().qkv.register_forward_pre_hook(paddle.jit.not_to_static(note_mode))

    def _observe_splits(self) -> None:
        def note_length(_block: object, inputs: tuple[Any, ...]) -> None:
            length = model.unpack(inputs[0])[0].shape[0 if self.split.sp else 1]
            self.facts["length between blocks"] = str(length)

        if not self.split.is_whole:
            self._first_block().register_forward_pre_hook(note_length)
        if self.parallel.loss.over_ranks is not None:
            self.parallel.loss.over_ranks.register_forward_post_hook(
                lambda *_: self.facts.update(loss="a vocabulary-parallel one")
            )

    def _observe_recomputation(self) -> None:
        """Detect recomputation: what is inside a block then runs more often than the block."""
        block, calls = self._first_block(), Counter[str]()

        def count(name: str) -> None:
            calls[name] += 1
            again = calls["inside"] > calls["around"]
            self.facts["backward pass"] = "one that recomputes" if again else "a plain one"

        def counted(*inputs: Any) -> Any:
            count("inside")
            return inside(*inputs)

        block.register_forward_pre_hook(lambda *_: count("around"))
        inside, block.body = block.body, counted

    def _first_block(self) -> model.Block:
        return next(b for b in self.parallel.layers.sublayers() if isinstance(b, model.Block))

    def _observe_implementation(self) -> None:
        merged = self.inner._append_optimize_multi_tensor_op

        def observed(*arguments: Any, **options: Any) -> Any:
            self.facts["optimizer implementation"] = "foreach"
            return merged(*arguments, **options)

        self.facts["optimizer implementation"] = "loop"
        self.inner._append_optimize_multi_tensor_op = observed

    def _observe_precision(self) -> None:
        names = {getattr(paddle, dtype): name for name, dtype in TYPES.items()}
        self._first_block().qkv.register_forward_post_hook(
            lambda _, __, output: self.facts.update(precision=names.get(output.dtype, "fp32"))
        )

    def _observe_gradients(self) -> None:
        """Capture gradients inside `train_batch`, which reduces, clips, steps and clears them."""
        apply = self.inner._apply_optimize

        def observed(*arguments: Any, params_grads: Any, **options: Any) -> Any:
            pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
            self._gradients += self.local_shards.gradients(pairs)
            return apply(*arguments, params_grads=params_grads, **options)

        self.inner._apply_optimize = observed

    def allocate_state(self) -> None:
        """Create the state. Call it late, so a load meets a fresh optimizer as a user's does."""
        if not self.has_state:
            optimizer.allocate_state(self.inner, self._owned_parameters())
            self.has_state = True

    def _owned_parameters(self) -> list[Tensor]:
        """The parameters whose optimizer state this rank keeps."""
        if self.slices:
            return self.slices.parameters()
        if self.context.layout.sharding == "stage3":
            self.model.init_optimizer_for_slice_param()
        parameters = optimizers.parameters(self.inner)
        if self.context.layout.sharding == "stage2":
            owners, dp_rank = self.optimizer.param2rank, self.context.dp_rank
            return [each for each in parameters if owners[each.name] == dp_rank]
        return parameters

    def train(self, batch: Batch) -> Stepped:
        self.model.train()
        rate, self._gradients = self.inner.get_lr(), []
        scale = self.scaler.state_dict()["scale"].item() if self.scaler else 1.0
        self.routers.start_batch(scale / self.parallel.micro_batches)
        self.parallel.loss.start_batch(self.split.cut(batch.labels))
        if hasattr(self.model, "train_batch"):
            with self._precision():
                loss = self.model.train_batch(
                    self._inputs(batch), self.optimizer, self.scheduler, self.scaler
                ).item()
        else:
            loss = self._accumulate_and_step(batch)
        if self.context.layout.sharding == "stage3":
            workarounds.release_frozen_weights(self.model)
        self.allocate_state()  # a skipped step creates no optimizer state
        self.routers.move_biases()
        self.average.move()
        if self.slices:
            self.facts["sharding"] = self.slices.describe(has_stepped=True)
        finite = all(np.isfinite(shard.values).all() for shard in self._gradients)
        skipped = self.scaler and self.parallel.anyone(not finite)
        if skipped and self.slices and self.recipe.clip:
            workarounds.clear_padding(self.optimizer._inner_opt)
        return Stepped(self.split.whole_loss(loss), rate, [] if skipped else self._gradients)

    def _accumulate_and_step(self, batch: Batch) -> float:
        count, total = self.parallel.micro_batches, 0.0
        is_replicated = isinstance(self.model, paddle.DataParallel)
        # DataParallel's documentation asks for this with any PyLayer, which `recompute` is.
        reduces_by_hand = is_replicated and self.recipe.recompute
        for index in range(count):
            flow, labels = self._inputs(batch.share(index, count))
            defers_sync = is_replicated and (index < count - 1 or reduces_by_hand)
            with self.model.no_sync() if defers_sync else nullcontext():
                with self._precision():
                    loss = self.parallel.loss(self.model(flow), labels)
                (self.scaler.scale(loss / count) if self.scaler else loss / count).backward()
            total += loss.item()
        if reduces_by_hand:
            fused_allreduce_gradients(self.model.parameters(), None)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.clear_grad()
        self.scheduler.step()
        return total / count

    def _precision(self) -> AbstractContextManager[None]:
        if self.recipe.precision not in TYPES:
            return nullcontext()
        autocast: AbstractContextManager[None] = paddle.amp.auto_cast(
            level="O2", dtype=TYPES[self.recipe.precision]
        )
        return autocast

    def _inputs(self, batch: Batch) -> list[Any]:
        cut = self.split.cut
        flow = paddle.to_tensor(cut(batch.tokens))
        if batch.mask is not None and batch.positions is not None:
            mask = self.split.cut_mask(batch.mask)
            flow = (flow, paddle.to_tensor(cut(batch.positions)), paddle.to_tensor(mask))
        return [flow, paddle.to_tensor(cut(batch.labels))]

    def evaluate(self, batch: Batch) -> Array | None:
        layout = self.context.layout
        self.model.eval()
        self.routers.start_batch()
        with paddle.no_grad(), self._precision():
            if not hasattr(self.model, "eval_batch"):
                logits = self.model(self._inputs(batch)[0])
            else:
                outputs = self.model.eval_batch(self._inputs(batch), compute_loss=False)
                if self.context.pp_rank < layout.pp - 1:
                    return None
                logits = paddle.concat(outputs)
        if layout.sharding == "stage3":
            workarounds.release_frozen_weights(self.model)
        return self.split.whole_logits(logits.astype("float32"))

    def generate(self, prompt: list[int], end: int | None) -> list[int]:
        def next_logits(tokens: list[int]) -> Array:
            return np.asarray(
                self.model(paddle.to_tensor([tokens]))[0, -1].astype("float32").numpy()
            )

        self.model.eval()
        with paddle.no_grad(), self._precision():
            return greedy(next_logits, prompt, self.recipe.model.length, end, self.parallel.anyone)

    def routes(self) -> dict[str, Array]:
        return self.routers.routes()

    def tensors(self) -> list[Shard]:
        self.allocate_state()
        return [*self.local_shards.shards(self.inner), *self.average.shards()]

    def scalars(self) -> dict[str, float]:
        found = {state.SCHEDULER_STEP: self.scheduler.last_epoch}
        if self.scaler:
            scaler = self.scaler.state_dict()
            found |= {state.SCALE: scaler["scale"].item(), state.GOOD_STEPS: scaler["incr_count"]}
        return found

    def random_state(self) -> bytes:
        tracked = tracker.random_state(self.context) if self.uses_tracker else b""
        return device.random_state(self.context) + tracked

    def restore(self, saved: Mapping[str, Array]) -> None:
        if any(state.kind_of(key) is Kind.OPTIMIZER for key in saved):
            self.allocate_state()
        self.local_shards.restore(self.inner, saved)
        self.average.restore(saved)
        if state.SCHEDULER_STEP in saved:
            optimizer.seek(self.scheduler, self.recipe.schedule, int(saved[state.SCHEDULER_STEP]))
        if state.SCALE in saved:
            scale = np.array([saved[state.SCALE]], np.float32)
            values = {"scale": scale, "incr_count": int(saved[state.GOOD_STEPS])}
            self.scaler.load_state_dict(self.scaler.state_dict() | values)
