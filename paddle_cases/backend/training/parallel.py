"""Laying the model out over the ranks: fleet's strategy, its PipelineLayer, and its wrappers."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.distributed.sharding import group_sharded_parallel

from sameloss.common.spec.layout import Layout, split_layers
from sameloss.common.spec.recipe import Recipe
from sameloss.paddle_cases.backend import BACKEND
from sameloss.paddle_cases.backend.training import model, stage1_v2, workarounds
from sameloss.paddle_cases.backend.training.loss import Loss
from sameloss.paddle_cases.backend.training.sequence import Split
from sameloss.suite.backend.context import RankContext

GROUP_SHARDING = {"stage2": "os_g", "stage3": "p_g_os"}


def degrees(layout: Layout) -> dict[str, int]:
    return {"mp_degree": layout.tp, "pp_degree": layout.pp, "dp_degree": layout.dp}


def grid(layout: Layout) -> dict[str, Any]:
    """The degrees and the order under which fleet numbers the ranks as `Layout` does."""
    if layout.ep > 1:
        # fleet lays a second grid over the first, and takes the CP ranks out of those that shard.
        return degrees(layout) | {
            "dp_degree": 1,
            "sharding_degree": layout.dp * layout.cp,
            "moe_sharding_degree": layout.edp,
            "ep_degree": layout.ep * layout.cp * layout.tp,
            "order": ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
            + (["cp"] if layout.cp > 1 else []),
            **({"cp_degree": layout.cp} if layout.cp > 1 else {}),
        }
    is_stage1 = layout.sharding and layout.sharding not in GROUP_SHARDING
    return degrees(layout) | {
        "dp_degree": 1 if is_stage1 else layout.dp,
        "sharding_degree": layout.dp if is_stage1 else 1,
        "sep_degree": layout.cp,
        "order": ["dp", "sharding", "pp", "sep", "mp"],
    }


class Parallel:
    """This rank's layers, before fleet wraps them."""

    def __init__(self, context: RankContext, recipe: Recipe) -> None:
        self.context, self.layout, self.recipe = context, context.layout, recipe
        self.kind = BACKEND.schedules[self.layout.schedule]
        self.micro_batches = recipe.data.micro_batches(self.layout.dp)
        fleet.init(is_collective=True, strategy=self._strategy(), log_level="WARNING")
        self.split = Split(recipe.model.length, self.layout, context.rank)
        self.splits_loss = recipe.loss_parallel and self.layout.tp > 1
        self.loss = Loss(recipe.data, self.split, self.splits_loss)
        is_plain = workarounds.avoids_pipeline_layer(self.layout)
        self.layers = self._plain() if is_plain else self._pipeline()
        for name, parameter in model.canonical_parameters(self.layers).items():
            parameter.trainable = recipe.parameters[name].trains
        if context.device.kind != "gpu":  # a plug-in may fall back to the CPU's kernel
            workarounds.scale_outside_frozen_norms(self.layers)

    def wrap(self, optimizer: Any, scaler: Any) -> tuple[Any, Any, Any]:
        if level := GROUP_SHARDING.get(str(self.layout.sharding)):
            # Stage 3 leaves parameters under `segment_size` whole, which would be all of ours.
            wrapped: tuple[Any, Any, Any] = group_sharded_parallel(
                self.layers, optimizer, level, scaler, segment_size=0
            )
            return wrapped
        if self.layout.world == 1:
            return self.layers, optimizer, scaler
        if stage1_v2.is_used(self.layout):
            optimizer = stage1_v2.with_main_grad(self.layers, optimizer)
        if self.layout.sp:  # before V2's hooks, which must find the gradients summed
            sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(
                self.layers, self.micro_batches, fuse_sequence_parallel_allreduce=False
            )
        wrapper = fleet.distributed_model(self.layers)
        scaler = scaler and fleet.distributed_scaler(scaler)
        optimizer = fleet.distributed_optimizer(optimizer)
        if stage1_v2.is_used(self.layout) and self.layout.pp > 1:
            workarounds.mark_tied_slices(optimizer._inner_opt)
            if self.recipe.model.tied:
                workarounds.slice_tied_weight_alike(wrapper)
            # The first step would do this, but a load needs the buffers that it makes.
            wrapper.register_sharding_comm_overlap_hook(optimizer)
        return wrapper, optimizer, scaler

    def anyone(self, flag: bool) -> bool:
        vote = paddle.full([1], float(flag))
        if self.layout.world > 1:
            dist.all_reduce(vote, dist.ReduceOp.MAX)
        return bool(vote.item())

    def _strategy(self) -> fleet.DistributedStrategy:
        layout, strategy = self.layout, fleet.DistributedStrategy()
        pipeline = {}
        if self.kind.v_shaped:
            pipeline["use_dualpipev"] = True
        if layout.schedule == "interleaved_balanced":
            pipeline["best_unbalanced_scheduler"] = True
        strategy.hybrid_configs = {
            **grid(layout),
            "split_norm_comm": bool(self.recipe.clip) and workarounds.sums_norm_by_axis(layout),
            "mp_configs": {"need_broadcast_data": False},  # every rank has the batch
            "pp_configs": pipeline,
        }
        strategy.pipeline_configs = {
            "accumulate_steps": self.micro_batches,
            "micro_batch_size": self.recipe.data.batch // layout.dp // self.micro_batches,
        }
        # The shapes of an evaluation would not suit training. Other schedules need their cache.
        if self.recipe.data.has_masks and layout.schedule == "1f1b":
            strategy.pipeline_configs = {"p2p_cache_shape": False}
        if layout.sp:  # a partial send needs TP peers with equal tensors
            strategy.pipeline_configs = {"enable_partial_send_recv": False}
        if stage1_v2.is_used(layout):
            stage1_v2.configure(strategy, layout, self.micro_batches)
        return strategy

    def _body(self) -> list[meta_parallel.LayerDesc]:
        spec, describe = self.recipe.model, meta_parallel.LayerDesc
        blocks = [
            describe(model.Block, self.recipe, n, self.context.tp_rank, self.layout.tp, self.split)
            for n in range(spec.layers)
        ]
        opening, closing = (describe(k, spec, self.split) for k in (model.Opening, model.Closing))
        return [opening, *blocks, closing]

    def _ends(self) -> list[meta_parallel.LayerDesc]:
        """A pipeline's first and last layer."""
        sizes, options = (self.recipe.model, self.layout.tp), {"splits_loss": self.splits_loss}
        if not self.recipe.model.tied:
            kinds = (model.Embedding, model.UntiedHead)
            return [meta_parallel.LayerDesc(kind, *sizes, **options) for kind in kinds]
        v_shaped = self.kind.v_shaped
        shared = meta_parallel.LocalSharedLayerDesc if v_shaped else meta_parallel.SharedLayerDesc
        return [
            shared("embed", model.Embedding, forward, "weight", *sizes, **options)
            for forward in (None, model.Embedding.logits)
        ]

    def _plain(self) -> nn.Layer:
        spec, tp = self.recipe.model, self.layout.tp
        embedding = model.Embedding(spec, tp, splits_loss=self.splits_loss)
        body = [description.build_layer() for description in self._body()]
        head = model.Head(embedding) if spec.tied else model.UntiedHead(spec, tp, self.splits_loss)
        return nn.Sequential(embedding, *body, head)

    def _pipeline(self) -> nn.Layer:
        layout, spec, v_shaped = self.layout, self.recipe.model, self.kind.v_shaped
        first, last = self._ends()
        # The embedding and the opening are the two layers before block 0.
        edges = [0, *(part.start + 2 for part in split_layers(spec.layers, layout.pp)[1:])]
        layers = meta_parallel.PipelineLayer(
            [first, *self._body(), last],
            topology=fleet.get_hybrid_communicate_group().topology(),
            loss_fn=self.loss.forward,
            seg_method=edges if self.kind.chunks == 1 else "layer:Block",
            num_virtual_pipeline_stages=1 if v_shaped else self.kind.chunks,
            **({"use_dualpipev": True} if v_shaped else {}),
        )
        if self.recipe.clip and layout.pp > 1 and not v_shaped and "embed" in layers.shared_layers:
            table = layers.shared_layers["embed"].weight
            workarounds.count_tied_weight_once(table, self.context.pp_rank == 0)
        return layers
