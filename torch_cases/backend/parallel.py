"""Laying the model out over the ranks: DTensor plans, FSDP, and pipeline stages."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from sameloss.common.models.table import INPUTS
from sameloss.common.spec.layout import split_layers
from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.torch_cases.backend import BACKEND, workarounds
from sameloss.torch_cases.backend.device import device_of
from sameloss.torch_cases.backend.model import Block, Stage

TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Parallel:
    """This rank's stages: one, or several under an interleaved schedule."""

    def __init__(self, context: RankContext, recipe: Recipe) -> None:
        layout = self.layout = context.layout
        self.context, self.recipe, self.device = context, recipe, device_of(context)
        self.mesh = init_device_mesh(
            self.device.type, (layout.dp, layout.pp, layout.tp), mesh_dim_names=("dp", "pp", "tp")
        )
        self.kind = BACKEND.schedules[layout.schedule]
        self.stage_count = layout.pp * self.kind.chunks
        pp_rank = context.pp_rank
        self.numbers = list(range(pp_rank, self.stage_count, layout.pp))
        if self.kind.v_shaped:
            self.numbers = [pp_rank, self.stage_count - 1 - pp_rank]
        layers = split_layers(recipe.model.layers, self.stage_count)
        self.stages = [self._build(layers[number]) for number in self.numbers]
        ties_across_ranks = layout.pp > 1 and not self.kind.v_shaped
        self.tied_group = self._make_tied_group() if ties_across_ranks else None

    def schedule(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Any:
        stages = [
            workarounds.PipelineStage(
                stage, number, self.stage_count, self.device, group=self.mesh.get_group("pp")
            )
            for number, stage in zip(self.numbers, self.stages, strict=True)
        ]
        micro_batches = self.recipe.data.micro_batches(self.layout.dp)
        build = getattr(pipelining, self.kind.class_name)
        schedule = build(stages if self.kind.chunks > 1 else stages[0], micro_batches, loss)
        workarounds.make_dualpipe_v_average(schedule, stages, micro_batches)
        return schedule

    def sum_tied_gradients(self) -> None:
        """Sum the gradients of the embedding's two copies, on the first and the last stage."""
        if self.layout.pp == 1:
            return
        tables = [stage.embed.weight for stage in self.stages if hasattr(stage, "embed")]
        for table in tables:
            # A lookup in a sharded table gives each rank the gradient of the whole table.
            if isinstance(table, DTensor) and table.grad.placements != table.placements:
                table.grad = table.grad.redistribute(placements=table.placements)
        halves = [local(table.grad) for table in tables]
        if len(halves) == 2:
            halves[1].copy_(halves[0].add_(halves[1]))
        elif halves and self.tied_group:
            dist.all_reduce(halves[0], group=self.tied_group)

    def anyone(self, flag: bool) -> bool:
        vote = torch.tensor(float(flag), device=self.device)
        dist.all_reduce(vote, dist.ReduceOp.MAX)
        return bool(vote)

    def _build(self, layers: range) -> nn.Module:
        stage = Stage(self.recipe, layers, self.context.tp_rank, self.layout.tp).to(self.device)
        if self.layout.tp > 1:
            self._split_tensors(stage)
        if self.layout.sharding in ("fsdp1", "fsdp1_orig_params"):
            return self._fsdp1(stage)
        # FSDP2 also does the mixed precision: its sharded fp32 parameters are the master weights.
        if self.layout.dp > 1 or self.recipe.precision != "fp32":
            policy = fsdp.MixedPrecisionPolicy(TYPES[self.recipe.precision], torch.float32)
            for module in (*stage.blocks.values(), stage):
                fsdp.fully_shard(module, mesh=self.mesh["dp"], mp_policy=policy)
                workarounds.make_fsdp2_average(module, self.context)
            fsdp.register_fsdp_forward_method(stage, "generate")
        return stage

    def _split_tensors(self, stage: Stage) -> None:
        plan = {}
        for name, _ in stage.named_modules():
            weight = self.recipe.parameters.get(f"{name}.weight")
            if weight and weight.split_axis is not None:
                if not weight.is_linear:
                    plan[name] = RowwiseParallel(input_layouts=Replicate())
                else:
                    plan[name] = (
                        RowwiseParallel() if weight.split_axis == INPUTS else ColwiseParallel()
                    )
        # The weights are set afterwards, so there is nothing to scatter yet.
        parallelize_module(stage, self.mesh["tp"], plan, src_data_rank=None)

    def _fsdp1(self, stage: Stage) -> nn.Module:
        return fsdp.FullyShardedDataParallel(
            stage,
            sharding_strategy=fsdp.ShardingStrategy.FULL_SHARD,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({Block}),
            mixed_precision=fsdp.MixedPrecision(TYPES[self.recipe.precision], torch.float32),
            device_id=self.device,
            use_orig_params=self.layout.sharding == "fsdp1_orig_params",
        )

    def _make_tied_group(self) -> dist.ProcessGroup | None:
        if self.layout.pp == 2:
            return self.mesh.get_group("pp")
        pipelines = self.mesh.mesh.movedim(1, -1).reshape(-1, self.layout.pp)
        return dist.new_subgroups_by_enumeration(pipelines[:, [0, -1]].tolist())[0]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor).detach()
