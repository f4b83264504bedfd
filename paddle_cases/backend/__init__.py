"""What PaddlePaddle can run. This module imports no framework."""

import os
import re
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sameloss.common.checkpoint import huggingface
from sameloss.common.spec.device import Device
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Evaluate, Generate, Phase, Save
from sameloss.paddle_cases.backend import library
from sameloss.paddle_cases.backend.training import auto_parallel
from sameloss.suite.backend import Backend, PipelineSchedule, Sharding, libraries

STAGE3 = "distributed.fleet.meta_parallel.sharding.group_sharded_stage3.GroupShardedStage3"
V2, OVERLAP = "stage1_v2", "stage1_v2_overlap"
V2_CLASS = "DygraphShardingOptimizerV2"
SHARDERS = "distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer"
EXPERT_GROUPS = "distributed.fleet.base.topology.EPHybridCommunicateGroup"
# What Paddle's launcher, fleet and gloo say where they expected a GPU.
LACKS_GPU = re.compile(
    r"not compiled with (CUDA|GPU)|CPU.only (version )?(of )?Paddle|Cannot use GPU|CUDAPlace"
    r"|attribute '_device_id'|in get_selected_devices|ProcessGroup ?[Gg]loo|gloo::"
    r"|[Oo]nly support (gpu|xpu|CUDA)|paddle\.device\.synchronize"
    r"|kernel `(c_\w+|fused_rms_norm_ext)` is not registered"
)


def sharding_of(layout: Layout) -> str | None:
    """The sharding that runs. fleet splits experts only over ranks that shard by stage 1 V2."""
    return layout.sharding or (V2 if layout.ep > 1 else None)


class Paddle(Backend):
    name = "paddle"
    distributions = ("paddlepaddle", "paddlepaddle-gpu")
    oldest = "3.2.2"
    source = "newer GPU builds come only from Paddle's own index, see https://www.paddlepaddle.org.cn/en/install/quick"
    devices = {
        "cuda": Device("gpu", "gpu", "nccl", "CUDA_VISIBLE_DEVICES"),
        "rocm": Device("gpu", "gpu", "nccl", "HIP_VISIBLE_DEVICES", "-1"),
        "xpu": Device("xpu", "xpu", "bkcl", "XPU_VISIBLE_DEVICES"),
        "plug-in": Device("", "", "xccl", "CUSTOM_DEVICE_ROOT"),
    }
    rank_variable = "PADDLE_TRAINER_ID"
    # fleet picks among the interleaved classes itself, by the number of micro-batches.
    schedules = {
        "1f1b": PipelineSchedule("PipelineParallel"),
        "interleaved": PipelineSchedule(
            "PipelineParallelWithInterleave", chunks=2, stages=3, micro_batches_per_stage=2
        ),
        "interleaved_fthenb": PipelineSchedule(
            "PipelineParallelWithInterleaveFthenB", chunks=2, stages=3
        ),
        "interleaved_balanced": PipelineSchedule("VPPFhenBInBalancedMemory", chunks=2, stages=3),
        "dualpipe_v": PipelineSchedule(
            "DualPipeVParallel", chunks=2, v_shaped=True, micro_batches_per_stage=2
        ),
    }
    shardings = {
        "stage1": Sharding("DygraphShardingOptimizer", ("tp", "pp", "cp")),
        V2: Sharding(V2_CLASS, ("tp", "pp", "ep", "cp")),
        OVERLAP: Sharding(f"{V2_CLASS} with overlap", ("tp", "pp", "ep", "cp")),
        "stage2": Sharding("GroupShardedStage2"),
        "stage3": Sharding("GroupShardedStage3"),
    }
    full_sharding = "stage3"
    multi_tensor = {"foreach": ("momentum", "adam")}
    workarounds = (
        "background_save_takes_a_snapshot",
        "clip_counts_split_weights_once_beside_experts",
        "clip_counts_split_weights_once_under_sep",
        "clip_counts_tied_weights_once",
        "clip_spans_parameter_groups",
        "dualpipe_v_saves",
        "every_optimizer_describes_its_state",
        "failed_background_save_raises",
        "flex_joins_flat_shards",
        "flex_load_fills_a_fresh_optimizer",
        "float_of_one_element",
        "frozen_norm_passes_its_gradient",
        "lamb_takes_whole_norms",
        "one_stage_averages_gradients",
        "overlap_sums_tied_gradients",
        "stage3_releases_frozen_weights",
        "stage3_restores_a_small_parameter",
        "v2_clip_counts_tied_weights_once",
        "v2_recovers_from_an_overflow",
        "v2_sums_the_first_step_over_sep",
        *auto_parallel.WORKAROUNDS,
        *library.WORKAROUNDS,
    )
    library_needs = library.NEEDS
    cpu_precisions = ("fp32",)
    cpu_precision_gap = "Paddle has no CPU kernel of matmul or adamw for that type"

    def stock_launcher(
        self, world: int, folder: Path, devices: Sequence[Device]
    ) -> tuple[list[str], dict[str, str]]:
        # The launcher only writes these ports into the environment. The ranks reserve their own.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = ["--host=127.0.0.1", "--ips=127.0.0.1", f"--start_port={port}"]
        options += [f"--nproc_per_node={world}", f"--log_dir={folder / 'launch'}"]
        launch = ["-m", "paddle.distributed.launch", *options]
        if devices[0].is_cpu:  # the launcher wants one entry per rank, and -1 means no device
            lists = ("CUDA_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES")
            variables = dict.fromkeys(lists, ",".join(["-1"] * world))
            return launch, variables | {"PADDLE_DISTRI_BACKEND": "gloo"}
        # If the user listed the visible devices, the launcher names each by its entry there.
        prefix = "CUDA" if devices[0].kind == "gpu" else devices[0].type.upper()
        listed = os.environ.get(f"{prefix}_VISIBLE_DEVICES", "all")
        names = [str(d.index) if listed == "all" else listed.split(",")[d.index] for d in devices]
        return [*launch, f"--devices={','.join(names)}"], {}

    def bridge(self, folder: Path) -> str:
        return str(self._module("any_trainer").install(folder))

    def needs_bridge(self, output: str) -> bool:
        return "paddle" in output.lower() and bool(LACKS_GPU.search(output))

    def needs(self, phase: Phase, device: Device) -> list[str]:
        layout, names = phase.layout, []
        if layout.auto:
            return auto_parallel.needs(phase)
        if layout.pp > 1:
            names.append(
                f"distributed.fleet.meta_parallel.{self.schedules[layout.schedule].class_name}"
            )
        if layout.schedule == "dualpipe_v" and not device.is_cpu:  # a CPU needs no events
            names.append("distributed.communication.deep_ep")
        if any(isinstance(a, Save) and self.saves_flex(layout, a) for a in phase.actions):
            names += ["nn.Layer.sharded_state_dict", "distributed.ShardedWeight"]
        if layout.sharding == "stage3":  # its optimizer state must exist before a load
            names.append(f"{STAGE3}.init_optimizer_for_slice_param")
        if sharding_of(layout) in (V2, OVERLAP):
            names.append(f"{SHARDERS}.{V2_CLASS}.sharded_state_dict")
        if layout.ep > 1:
            names += [EXPERT_GROUPS, "distributed.shard_weight"]
        if layout.ep > 1 and layout.cp > 1:
            names.append(f"{EXPERT_GROUPS}.get_context_parallel_group")
        if huggingface.is_used(phase):  # before 3.3, `full_param` takes a layer and no state
            names.append("distributed.flex_checkpoint.dcp.full_param.BaseAssembler")
        return [f"paddle.{name}" for name in names]

    def obstacle(self, phase: Phase, device: str) -> str | None:
        if phase.recipe.model.config:
            return libraries.obstacle(phase) or library.obstacle(phase.layout)
        layout, recipe, optimizer = phase.layout, phase.recipe, phase.recipe.optimizer
        if optimizer.kind == "muon":
            return "paddle.optimizer has no Muon"
        if recipe.float8:
            return "paddle.nn has no linear layer that trains in float8"
        if optimizer.state_bits == 8:
            return "paddle.optimizer has no AdamW with 8-bit state"
        if layout.auto and (obstacle := auto_parallel.obstacle(phase, device)):
            return obstacle
        if phase.has(Generate) and layout.pp > 1:
            return "fleet's pipeline takes fixed shapes, so it cannot generate"
        if phase.has(Evaluate) and layout.schedule != "1f1b":
            return "fleet returns logits from a pipeline only under 1f1b"
        if recipe.data.has_masks and layout.schedule == "dualpipe_v" and phase.trains:
            return "DualPipeV sends one shape in both directions, so no positions or mask"
        micro_batches = recipe.data.micro_batches(layout.dp)
        has_many = micro_batches >= 2 * layout.pp and phase.trains
        if has_many and layout.schedule in ("interleaved_fthenb", "interleaved_balanced"):
            return f"fleet chooses {layout.schedule} only below two micro-batches for each stage"
        if layout.schedule == "interleaved_fthenb" and micro_batches % layout.pp and phase.trains:
            return "fleet's interleaved_fthenb needs as many micro-batches as stages"
        sharding = sharding_of(layout)
        if sharding and optimizer.weight_decay and optimizer.kind in ("sgd", "adam"):
            return "Paddle's sharding takes no regularizer on a parameter: use adamw, or no decay"
        if layout.sharding == "stage3" and optimizer.kind == "lamb":
            return "stage 3 steps on flat slices, whose norms are not LAMB's"
        if huggingface.is_used(phase) and recipe.precision != "fp32":
            return "an export has the layers' weights, and O2 keeps the fp32 ones in the optimizer"
        if recipe.loss_parallel and layout.tp > 1 and device == "cpu":
            return (
                "ParallelCrossEntropy needs a GPU: c_softmax_with_cross_entropy has no CPU kernel"
            )
        if sharding in (V2, OVERLAP) and (obstacle := _v2_obstacle(phase)):
            return obstacle
        if recipe.compile and (obstacle := _compile_obstacle(phase, device)):
            return obstacle
        return super().obstacle(phase, device)

    def remarks(self, phase: Phase) -> list[str]:
        layout, remarks = phase.layout, []
        if not phase.trains:
            return []
        if layout.ep > 1:
            remarks.append("In Paddle, _epN means sharding stage 1 V2 over the DP ranks too.")
        if layout.cp > 1:
            remarks.append(
                f"In Paddle, _cpN is fleet's {'cp' if layout.ep > 1 else 'sep'}_degree. fleet has "
                "no attention for it, so sameloss gathers the keys and values itself."
            )
        return remarks

    def classes_asked_for(self, layout: Layout) -> dict[str, str]:
        if layout.auto:
            return auto_parallel.classes_asked_for(layout)
        return super().classes_asked_for(replace(layout, sharding=sharding_of(layout)))

    def saves_flex(self, layout: Layout, request: Save) -> bool:
        """Whether a save needs the flex format rather than a pipeline's layer files.

        `PipelineLayer.save_state_dict` serves only a pipeline, in one layout, with no sharding.
        CP peers would all write the same files.
        """
        has_layer_files = layout.pp > 1 and layout.cp == 1 and not sharding_of(layout)
        return request.reshardable or request.background or not has_layer_files


def _v2_obstacle(phase: Phase) -> str | None:
    layout, recipe = phase.layout, phase.recipe
    if recipe.optimizer.kind == "lamb":
        return "stage 1 V2 steps on flat slices, whose norms are not LAMB's"
    if recipe.optimizer.implementation == "foreach":
        return "use_multi_tensor does not look at main_grad, which stage 1 V2 needs"
    if layout.sharding != OVERLAP or not phase.trains:
        return None
    if layout.pp == 1 and recipe.precision == "fp16":
        return "fleet's loss scaler fails under V2's comm_overlap (overlap_takes_a_loss_scaler)"
    if layout.pp > 1 and layout.ep > 1:
        return "sharding_comm_overlap mixes experts up (pipeline_overlap_keeps_experts_apart)"
    if layout.pp > 1 and layout.cp > 1:
        return "fleet allows no sep_degree beside sharding_comm_overlap"
    if layout.schedule == "interleaved_balanced":
        return "fleet allows no best_unbalanced_scheduler beside sharding_comm_overlap"
    if layout.schedule == "dualpipe_v":
        return "DualPipeV never waits for the collectives that sharding_comm_overlap starts"
    return None


def _compile_obstacle(phase: Phase, device: str) -> str | None:
    layout, recipe = phase.layout, phase.recipe
    if recipe.has_experts:
        return "to_static cannot make one graph of experts, whose sizes the host works out"
    if layout.sp or layout.cp > 1 or layout.sharding == "stage3":
        return "to_static cannot trace the all_gather of SP, CP or stage 3, which is eager only"
    if layout.tp > 1 and device != "gpu":  # on a plug-in, the graph finds no communicator
        return "a compiled tensor-parallel layer needs a GPU: c_identity has no CPU kernel"
    if layout.sharding == "stage2":
        return "stage 2 reduces compiled gradients wrongly (stage2_reduces_compiled_gradients)"
    if recipe.model.attention_dropout and recipe.model.dropout:
        return "to_static ignores fleet's tracker (compiled_dropout_uses_the_tracker)"
    if recipe.recompute:
        return "recompute gets no gradient from the graph that to_static traced in its first pass"
    return None


BACKEND = Paddle()
