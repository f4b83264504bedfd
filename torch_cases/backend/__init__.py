"""What PyTorch can run. This module imports no framework."""

from collections.abc import Sequence
from pathlib import Path

from sameloss.common.spec.device import Device
from sameloss.common.spec.phase import Evaluate, Generate, Phase, Save
from sameloss.suite.backend import Backend, PipelineSchedule, Sharding


class Torch(Backend):
    name = "torch"
    distributions = ("torch",)
    oldest = "2.8.0"
    source = "see https://pytorch.org/get-started/locally/ for a newer one"
    devices = {
        "cuda": Device("gpu", "cuda", "nccl", "CUDA_VISIBLE_DEVICES"),
        "rocm": Device("gpu", "cuda", "nccl", "HIP_VISIBLE_DEVICES", "-1"),
        "xpu": Device("xpu", "xpu", "xccl", "ONEAPI_DEVICE_SELECTOR", "!*:gpu"),
        "plug-in": Device("", "", "", "TORCH_DEVICE_BACKEND_AUTOLOAD", "0"),
    }
    rank_variable = "RANK"
    schedules = {
        "1f1b": PipelineSchedule("Schedule1F1B"),
        "gpipe": PipelineSchedule("ScheduleGPipe"),
        "interleaved": PipelineSchedule("ScheduleInterleaved1F1B", chunks=2),
        "looped_bfs": PipelineSchedule("ScheduleLoopedBFS", chunks=2),
        "interleaved_zero_bubble": PipelineSchedule("ScheduleInterleavedZeroBubble", chunks=2),
        "zbv_zero_bubble": PipelineSchedule("ScheduleZBVZeroBubble", chunks=2, v_shaped=True),
        "dualpipe_v": PipelineSchedule(
            "ScheduleDualPipeV", chunks=2, v_shaped=True, micro_batches_per_stage=2
        ),
    }
    shardings = {
        "fsdp1": Sharding("FullyShardedDataParallel", decay_groups=False),
        "fsdp1_orig_params": Sharding("FullyShardedDataParallel"),
        "fsdp2": Sharding("FSDPStage", ("tp", "pp", "ep", "cp")),
    }
    full_sharding = "fsdp2"
    multi_tensor = dict.fromkeys(("foreach", "fused"), ("sgd", "momentum", "adam", "adamw"))
    workarounds = (
        "dualpipe_v_averages_gradients",
        "foreach_takes_plain_and_distributed_tensors",
        "fsdp2_averages_gradients",
        "fused_adam_spans_meshes",
        "milestones_come_back_as_numbers",
        "pipeline_starts_over_gloo",
        "reading_state_takes_no_step",
        "shape_inference_draws_nothing",
        "stage_may_return_a_slice",
        "v_schedule_starts_over_gloo",
    )
    cpu_precisions = ("fp32", "bf16", "fp16")

    def stock_launcher(
        self, world: int, folder: Path, devices: Sequence[Device]
    ) -> tuple[list[str], dict[str, str]]:
        # torchrun meets over a file here, because its TCP store listens on every interface.
        options = [f"--nproc-per-node={world}", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
        options += [
            f"--rdzv-endpoint={folder / 'rendezvous/torchrun'}",
            "--rdzv-conf=store_type=file",
        ]
        return ["-m", "torch.distributed.run", *options], {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"
        }

    def needs(self, phase: Phase, device: Device) -> list[str]:
        layout, names = phase.layout, []
        if layout.pp > 1:
            names.append(f"pipelining.{self.schedules[layout.schedule].class_name}")
            if phase.has(Evaluate):
                names.append("pipelining.Schedule1F1B.eval")
        if layout.dp > 1 or phase.recipe.precision != "fp32":
            names.append("fsdp.fully_shard")
        if any(isinstance(action, Save) and action.background for action in phase.actions):
            names.append("checkpoint.async_save")
        return [f"torch.distributed.{name}" for name in names] + ["torch.nn.utils.get_total_norm"]

    def obstacle(self, phase: Phase, device: str) -> str | None:
        if phase.has(Generate) and phase.layout.pp > 1:
            return "torch.distributed.pipelining takes fixed shapes, so it cannot generate"
        return super().obstacle(phase, device)


BACKEND = Torch()
