"""What PaddlePaddle can run. This module imports no framework."""

import socket
from pathlib import Path

from sameloss.common.layout import Layout
from sameloss.common.phase import Evaluate, Generate, Phase, Save
from sameloss.suite.backend import Backend, PipelineSchedule, Sharding


class Paddle(Backend):
    name = "paddle"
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
        "stage1": Sharding("DygraphShardingOptimizer", hybrid=True),
        "stage2": Sharding("GroupShardedStage2"),
        "stage3": Sharding("GroupShardedStage3"),
    }
    full_sharding = "stage3"
    cpu_precisions = ("fp32",)
    cpu_precision_gap = "Paddle has no CPU kernel of matmul or adamw for that type"

    def stock_launcher(
        self, world: int, folder: Path, gpu: bool
    ) -> tuple[list[str], dict[str, str]]:
        # The launcher only writes these ports into the environment. The ranks reserve their own.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = ["--host=127.0.0.1", "--ips=127.0.0.1", f"--start_port={port}"]
        options += [f"--nproc_per_node={world}", f"--log_dir={folder / 'launch'}"]
        # It wants an entry of this list for each rank, and -1 is no GPU.
        on_cpu = {"PADDLE_DISTRI_BACKEND": "gloo", "CUDA_VISIBLE_DEVICES": ",".join(["-1"] * world)}
        return ["-m", "paddle.distributed.launch", *options], {} if gpu else on_cpu

    def needs(self, phase: Phase, gpu: bool) -> list[str]:
        layout, names = phase.layout, []
        if layout.pp > 1:
            names.append(f"distributed.fleet.meta_parallel.{self.schedules[layout.schedule].runs}")
        if gpu and layout.schedule == "dualpipe_v":  # for its events, which a CPU has none of
            names.append("distributed.communication.deep_ep")
        if any(isinstance(a, Save) and self.saves_flex(layout, a) for a in phase.actions):
            names += ["nn.Layer.sharded_state_dict", "distributed.ShardedWeight"]
        if layout.sharding == "stage3":  # its optimizer state must exist before a load
            module = "distributed.fleet.meta_parallel.sharding.group_sharded_stage3"
            names.append(f"{module}.GroupShardedStage3.init_optimizer_for_slice_param")
        return [f"paddle.{name}" for name in names]

    def obstacle(self, phase: Phase, device: str) -> str | None:
        layout, optimizer = phase.layout, phase.recipe.optimizer
        if phase.has(Generate) and layout.pp > 1:
            return "fleet's pipeline takes fixed shapes, so it cannot generate"
        if phase.has(Evaluate) and layout.schedule != "1f1b":
            return "fleet returns logits from a pipeline only under 1f1b"
        if layout.sharding and optimizer.weight_decay and optimizer.kind in ("sgd", "adam"):
            return "Paddle's sharding takes no regularizer on a parameter: use adamw, or no decay"
        if layout.sharding == "stage3" and optimizer.kind == "lamb":
            return "stage 3 steps on flat slices, whose norms are not LAMB's"
        return super().obstacle(phase, device)

    def saves_flex(self, layout: Layout, request: Save) -> bool:
        """`save_state_dict` is a pipeline's, for one layout, and knows neither V nor sharding."""
        plain = (
            layout.pp > 1 and not layout.sharding and not self.schedules[layout.schedule].v_shaped
        )
        return request.reshardable or request.background or not plain


BACKEND = Paddle()
