"""Laying the model out over the ranks: fleet's strategy, its PipelineLayer, and its wrappers."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.sharding import group_sharded_parallel

from sameloss.common.spec.layout import Layout, split_layers
from sameloss.common.spec.recipe import Recipe
from sameloss.paddle_cases.backend import BACKEND, model, workarounds
from sameloss.paddle_cases.backend.cpu_bridge import device_stubs
from sameloss.suite.backend.context import RankContext

GROUP_SHARDING = {"stage2": "os_g", "stage3": "p_g_os"}


def degrees(layout: Layout) -> dict[str, int]:
    return {"mp_degree": layout.tp, "pp_degree": layout.pp, "dp_degree": layout.dp}


class Parallel:
    """This rank's layers, before fleet wraps them."""

    def __init__(self, context: RankContext, recipe: Recipe) -> None:
        self.context, self.layout, self.recipe = context, context.layout, recipe
        self.kind = BACKEND.schedules[self.layout.schedule]
        self.micro_batches = recipe.data.micro_batches(self.layout.dp)
        fleet.init(is_collective=True, strategy=self._strategy(), log_level="WARNING")
        is_plain = workarounds.avoids_pipeline_layer(self.layout)
        self.layers = self._plain() if is_plain else self._pipeline()

    def wrap(self, optimizer: Any, scaler: Any) -> tuple[Any, Any, Any]:
        if level := GROUP_SHARDING.get(str(self.layout.sharding)):
            # Stage 3 leaves parameters under `segment_size` whole, which would be all of ours.
            wrapped: tuple[Any, Any, Any] = group_sharded_parallel(
                self.layers, optimizer, level, scaler, segment_size=0
            )
            return wrapped
        if self.layout.world == 1:
            return self.layers, optimizer, scaler
        wrapper = fleet.distributed_model(self.layers)
        scaler = scaler and fleet.distributed_scaler(scaler)
        return wrapper, fleet.distributed_optimizer(optimizer), scaler

    def anyone(self, flag: bool) -> bool:
        vote = paddle.full([1], float(flag))
        if self.layout.world > 1:
            dist.all_reduce(vote, dist.ReduceOp.MAX)
        return bool(vote.item())

    def _strategy(self) -> fleet.DistributedStrategy:
        layout, strategy = self.layout, fleet.DistributedStrategy()
        sharding_degree = layout.dp if layout.sharding == "stage1" else 1
        pipeline = {}
        if self.kind.v_shaped:
            pipeline["use_dualpipev"] = True
        if layout.schedule == "interleaved_balanced":
            pipeline["best_unbalanced_scheduler"] = True
        strategy.hybrid_configs = {
            **degrees(layout),
            "dp_degree": layout.dp // sharding_degree,
            "sharding_degree": sharding_degree,
            "order": ["dp", "sharding", "pp", "sep", "mp"],
            "mp_configs": {"need_broadcast_data": False},  # every rank has the batch
            "pp_configs": pipeline,
        }
        strategy.pipeline_configs = {
            "accumulate_steps": self.micro_batches,
            "micro_batch_size": self.recipe.data.batch // layout.dp // self.micro_batches,
        }
        if self.context.device.is_cpu:
            device_stubs.configure(strategy)
        return strategy

    def _body(self) -> list[meta_parallel.LayerDesc]:
        spec, tp_rank, describe = (
            self.recipe.model,
            self.context.tp_rank,
            meta_parallel.LayerDesc,
        )
        blocks = [
            describe(model.Block, self.recipe, n, tp_rank, self.layout.tp)
            for n in range(spec.layers)
        ]
        return [describe(model.Opening, spec), *blocks, describe(model.Closing, spec)]

    def _plain(self) -> nn.Layer:
        embedding = model.Embedding(self.recipe.model, self.layout.tp)
        body = (description.build_layer() for description in self._body())
        return nn.Sequential(embedding, *body, model.Head(embedding))

    def _pipeline(self) -> nn.Layer:
        layout, spec, v_shaped = self.layout, self.recipe.model, self.kind.v_shaped
        shared = meta_parallel.LocalSharedLayerDesc if v_shaped else meta_parallel.SharedLayerDesc
        first, last = (
            shared("embed", model.Embedding, forward, "weight", spec, layout.tp)
            for forward in (None, model.Embedding.logits)
        )
        # The embedding and the opening are the two layers before block 0.
        edges = [0, *(part.start + 2 for part in split_layers(spec.layers, layout.pp)[1:])]
        layers = meta_parallel.PipelineLayer(
            [first, *self._body(), last],
            topology=fleet.get_hybrid_communicate_group().topology(),
            loss_fn=model.cross_entropy,
            seg_method=edges if self.kind.chunks == 1 else "layer:Block",
            num_virtual_pipeline_stages=1 if v_shaped else self.kind.chunks,
            **({"use_dualpipev": True} if v_shaped else {}),
        )
        if self.recipe.clip and layout.pp > 1 and not v_shaped and "embed" in layers.shared_layers:
            table = layers.shared_layers["embed"].weight
            workarounds.count_tied_weight_once(table, self.context.pp_rank == 0)
        return layers
