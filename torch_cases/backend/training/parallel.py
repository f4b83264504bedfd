"""Laying the model out over the ranks: its stages, and the data-parallel wrappers round them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from sameloss.common.models.decoder import EMBEDDING
from sameloss.common.spec.layout import split_layers
from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker.workarounds import unproven
from sameloss.torch_cases.backend import BACKEND
from sameloss.torch_cases.backend.device import device_of
from sameloss.torch_cases.backend.live.tensors import local
from sameloss.torch_cases.backend.training import low_precision, workarounds
from sameloss.torch_cases.backend.training.meshes import Meshes
from sameloss.torch_cases.backend.training.model import Stage, blocks_of
from sameloss.torch_cases.backend.training.observers import TYPES, observed_compiler
from sameloss.torch_cases.backend.training.tensor_parallel import Peers

DDP_SHARDINGS, FSDP1_SHARDINGS = ("ddp", "zero"), ("fsdp1", "fsdp1_orig_params")


class Parallel:
    """This rank's stages: one, or several under an interleaved schedule.

    `stages` are the modules that run, and `models` the same ones inside their wrappers, if any.
    """

    def __init__(self, context: RankContext, recipe: Recipe) -> None:
        layout = self.layout = context.layout
        self.context, self.recipe, self.device = context, recipe, device_of(context)
        self.meshes, self.facts = Meshes(layout, self.device.type), dict[str, str]()
        self.mesh = self.meshes.dense
        self.peers = Peers(self.mesh["tp"] if layout.tp > 1 else None, layout.sp)
        self.micro_batches = recipe.data.micro_batches(layout.dp)
        # What the sum of the gradients is divided by. With uneven labels, the loss divides by their
        # count instead. DDP and FSDP1 have no setting for that, so the loss undoes their division.
        sums = recipe.data.uneven_labels
        self.micro_batch_divisor = 1 if sums else self.micro_batches
        always_averages = layout.sharding in DDP_SHARDINGS + FSDP1_SHARDINGS
        self.replica_divisor = 1 if sums and not always_averages else self.meshes.data.size()
        self.kind = BACKEND.schedules[layout.schedule]
        self.stage_count = layout.pp * self.kind.chunks
        pp_rank = context.pp_rank
        self.numbers = list(range(pp_rank, self.stage_count, layout.pp))
        if self.kind.v_shaped:
            self.numbers = [pp_rank, self.stage_count - 1 - pp_rank]
        layers = split_layers(recipe.model.layers, self.stage_count)
        self.models = [self._build(layers[number]) for number in self.numbers]
        self.stages = [self._wrap(model) for model in self.models]
        self.is_tied = layout.pp > 1 and recipe.model.tied and recipe.parameters[EMBEDDING].trains
        ties_across_ranks = self.is_tied and not self.kind.v_shaped
        self.tied_group = self._make_tied_group() if ties_across_ranks else None

    def schedule(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Any:
        stages = [
            workarounds.PipelineStage(
                stage, number, self.stage_count, self.device, group=self.mesh.get_group("pp")
            )
            for number, stage in zip(self.numbers, self.stages, strict=True)
        ]
        build = getattr(pipelining, self.kind.class_name)
        own = stages if self.kind.chunks > 1 else stages[0]
        schedule = build(own, self.micro_batches, loss, scale_grads=self.micro_batch_divisor > 1)
        workarounds.make_dualpipe_v_average(schedule, stages, self.micro_batches)
        return schedule

    def place_gradients(self) -> None:
        """Shard each gradient as its parameter is. A lookup in a sharded table gives the gradient
        of the whole table, and a norm that sees part of a sequence gives one term of a sum."""
        for parameter in (each for stage in self.stages for each in stage.parameters()):
            grad = parameter.grad
            if isinstance(grad, DTensor) and grad.placements != parameter.placements:
                parameter.grad = grad.redistribute(placements=parameter.placements)

    def sum_tied_gradients(self) -> None:
        """Sum the gradients of the embedding's two copies, on the first and the last stage."""
        if not self.is_tied:
            return
        tables = [model.embed.weight for model in self.models if hasattr(model, "embed")]
        halves = [local(table.grad) for table in tables]
        if len(halves) == 2:
            halves[1].copy_(halves[0].add_(halves[1]))
        elif halves and self.tied_group:
            dist.all_reduce(halves[0], group=self.tied_group)

    def anyone(self, flag: bool) -> bool:
        vote = torch.tensor(float(flag), device=self.device)
        dist.all_reduce(vote, dist.ReduceOp.MAX)
        return bool(vote)

    def _build(self, layers: range) -> Stage:
        stage, meshes = Stage(self.recipe, layers, self.peers), self.meshes
        stage.to(self.device)
        if self.recipe.float8:
            low_precision.convert_to_float8(stage, self.recipe, self.context, self.facts)
        if self.layout.tp > 1:
            self.peers.parallelize(stage, self.recipe)
        for block in stage.blocks.values():
            block.fused_attention = self.layout.cp > 1
            if block.moe and meshes.context:
                block.moe.sequence_group = meshes.context.get_group()
            if block.moe and meshes.experts:
                block.moe.experts.split_over(meshes.experts["ep"])
        for name, parameter in stage.named_parameters():
            parameter.requires_grad_(self.recipe.parameters[name].trains)
        if self.recipe.compile:
            unproven("Inductor's kernels, since the blocks are compiled by aot_eager")
            compiler = observed_compiler("aot_eager", self.facts)
            for number, block in stage.blocks.items():
                stage.blocks[number] = torch.compile(block, backend=compiler)
            if self.layout.tp > 1 and stage.is_first:
                workarounds.unwrap_for_compiled_blocks(stage.embed)
        return stage

    def _wrap(self, stage: Stage) -> nn.Module:
        if self.layout.sharding in FSDP1_SHARDINGS:
            return self._fsdp1(stage)
        if self.layout.sharding in DDP_SHARDINGS:
            return self._ddp(stage)
        # FSDP2 also does the mixed precision: its sharded fp32 parameters are the master weights.
        if self.meshes.data.size() > 1 or self.recipe.precision != "fp32":
            self._fsdp2(stage)
        return stage

    def _ddp(self, stage: nn.Module) -> nn.Module:
        if dtype := TYPES[self.recipe.precision]:
            stage.forward = torch.autocast(self.device.type, dtype)(stage.forward)
        group = self.meshes.data.get_group()
        return DistributedDataParallel(
            stage, process_group=group, **workarounds.buckets_for(group.size())
        )

    def _fsdp2(self, stage: Stage) -> None:
        policy = fsdp.MixedPrecisionPolicy(TYPES[self.recipe.precision], torch.float32)
        options = {"mp_policy": policy, **workarounds.resharding_for(self.layout.schedule)}
        for block in blocks_of(stage).values():
            if mesh := self.meshes.experts and self.meshes.experts["edp"]:
                # An expert's gradient is summed over the tokens of all replicas, not only edp's.
                self._set_divisor(fsdp.fully_shard(block.moe.experts, mesh=mesh, **options), mesh)
        for module in (*stage.blocks.values(), stage):
            fsdp.fully_shard(module, mesh=self.meshes.data, **options)
            self._set_divisor(module, self.meshes.data)
        fsdp.register_fsdp_forward_method(stage, "generate")

    def _set_divisor(self, module: Any, mesh: DeviceMesh) -> None:
        if self.replica_divisor == mesh.size():  # which is FSDP2's default
            workarounds.make_fsdp2_average(module, mesh)
        else:
            module.set_gradient_divide_factor(self.replica_divisor)
            workarounds.make_fsdp2_divide(module, mesh)

    def _fsdp1(self, stage: Stage) -> nn.Module:
        # A compiled block is wrapped from outside, or FSDP's own hooks would be compiled too.
        units = {type(block) for block in stage.blocks.values()}
        return fsdp.FullyShardedDataParallel(
            stage,
            sharding_strategy=fsdp.ShardingStrategy.FULL_SHARD,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy(units),
            mixed_precision=fsdp.MixedPrecision(TYPES[self.recipe.precision], torch.float32),
            device_id=self.device,
            use_orig_params=self.layout.sharding == "fsdp1_orig_params",
        )

    def _make_tied_group(self) -> dist.ProcessGroup | None:
        if self.layout.pp == 2:
            return self.mesh.get_group("pp")
        return dist.new_subgroups_by_enumeration(self.meshes.pipeline_ends())[0]
