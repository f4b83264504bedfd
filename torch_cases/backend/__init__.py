"""What PyTorch can run. This module imports no framework."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from sameloss.common.checkpoint import huggingface
from sameloss.common.models import family_of
from sameloss.common.spec.device import Device
from sameloss.common.spec.phase import Evaluate, Generate, Load, Phase, Save
from sameloss.suite.backend import Backend, PipelineSchedule, Sharding, libraries
from sameloss.torch_cases.backend import library, low_precision_limits

# These schedules work out the inputs' gradients first, and the weights' later.
SPLIT_BACKWARD = ("interleaved_zero_bubble", "zbv_zero_bubble", "dualpipe_v")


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
        "ddp": Sharding("DistributedDataParallel", ("pp", "cp")),
        "zero": Sharding("ZeroRedundancyOptimizer", ("pp", "cp")),
        "fsdp1": Sharding("FullyShardedDataParallel", ("cp",), decay_groups=False),
        "fsdp1_orig_params": Sharding("FullyShardedDataParallel", ("cp",)),
        "fsdp2": Sharding("FSDPStage", ("tp", "pp", "ep", "cp")),
        "hsdp": Sharding("FSDPStage on a hybrid mesh", ("tp", "pp", "ep", "cp"), ranks=4),
    }
    full_sharding = "fsdp2"
    multi_tensor = dict.fromkeys(("foreach", "fused"), ("sgd", "momentum", "adam", "adamw"))
    workarounds = (
        "compiled_block_passes_its_gradient",
        "context_parallel_runs_on_cpu",
        "ddp_resumes_on_three_ranks",
        "dualpipe_v_averages_gradients",
        "foreach_takes_plain_and_distributed_tensors",
        "from_pretrained_aligns_its_weights",
        "fsdp2_averages_gradients",
        "fsdp2_divides_over_gloo",
        "fused_adam_spans_meshes",
        "milestones_come_back_as_numbers",
        "partial_gradient_divides_in_place",
        "pipeline_starts_over_gloo",
        "pipeline_takes_ddp",
        "rank_without_a_shard_loads",
        "reading_state_takes_no_step",
        "resumed_loader_draws_nothing",
        "ring_attention_takes_any_length",
        "shape_inference_draws_nothing",
        "stage_may_return_a_slice",
        "v_schedule_starts_over_gloo",
        "zero_bubble_keeps_fsdp2_gradients",
        "zero_describes_its_state",
    )
    library_needs = library.NEEDS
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
        if layout.cp > 1 and device.is_cpu:
            names.append("tensor.experimental._context_parallel._attention.custom_ops")
        if layout.dp > 1 or phase.recipe.precision != "fp32":
            names.append("fsdp.fully_shard")
        if any(isinstance(action, Save) and action.background for action in phase.actions):
            names.append("checkpoint.async_save")
        packages = ["torchdata.stateful_dataloader"] if phase.recipe.data.workers else []
        if huggingface.is_used(phase):
            names.append("checkpoint._consolidate_hf_safetensors")
            packages.append("safetensors")
        names = [f"distributed.{name}" for name in names] + ["nn.utils.get_total_norm"]
        if phase.recipe.optimizer.kind == "muon":
            names.append("optim.Muon")
        return [f"torch.{name}" for name in names] + packages

    def warm_up(self, package: str) -> None:
        if package == "torchao":
            for name in ("torchao.float8", "torchao.optim", "torch._inductor.codegen.triton"):
                importlib.import_module(name)
        else:
            super().warm_up(package)

    def obstacle(self, phase: Phase, device: str) -> str | None:
        if phase.recipe.model.config:
            return libraries.obstacle(phase) or library.obstacle(phase.layout)
        layout, recipe = phase.layout, phase.recipe
        is_fsdp1, generates = str(layout.sharding).startswith("fsdp1"), phase.has(Generate)
        has_bias = recipe.data.has_masks or family_of(recipe.model).slopes().any()
        tracks = layout.tp > 1 and recipe.model.attention_dropout and recipe.model.dropout
        freezes = any(not (row.trains or row.is_buffer) for row in recipe.parameters.values())
        splits_backward = layout.schedule in SPLIT_BACKWARD and phase.trains
        for blocked, reason in (
            (layout.auto, "Layout.auto is Paddle's `parallelize`, which Torch does not have"),
            (
                generates and layout.pp > 1,
                "torch.distributed.pipelining takes fixed shapes, so it cannot generate",
            ),
            (
                phase.has(Evaluate) and layout.schedule in ("zbv_zero_bubble", "dualpipe_v"),
                "a V-shaped schedule raises in `eval`: see the known case v_schedule_evaluates",
            ),
            (
                recipe.compile and recipe.recompute,
                "the hook by which sameloss sees a recomputation keeps it from being compiled",
            ),
            (
                splits_backward and recipe.compile,
                "Torch refuses torch.compile in a schedule that splits the backward pass",
            ),
            (
                splits_backward and layout.sharding in ("ddp", "zero"),
                "DDP misses a split backward pass (zero_bubble_averages_ddp_gradients)",
            ),
            (
                splits_backward and recipe.loss_parallel and layout.tp > 1,
                "a split backward pass raises on a DTensor's loss (zero_bubble_takes_a_view)",
            ),
            (
                layout.cp > 1 and has_bias,
                "Torch's ring attention takes no attention bias, so no ALiBi, mask or packing",
            ),
            (
                layout.cp > 1 and device not in ("cpu", "gpu", "xpu"),
                "Torch's ring attention takes only the flash, efficient and cuDNN kernels",
            ),
            (tracks and device == "cpu", "DTensor's OffsetBasedRNGTracker refuses a CPU"),
            (
                layout.sharding == "hsdp" and (layout.dp % 2 or layout.dp < 4),
                "hsdp keeps two copies of each shard, so it needs an even DP size of 4 or more",
            ),
            (
                is_fsdp1 and (recipe.average or recipe.optimizer.kind in ("lamb", "muon")),
                "FSDP1 flattens the parameters, and LAMB, Muon and an average need each one whole",
            ),
            (
                is_fsdp1 and recipe.compile and (phase.has(Save) or phase.has(Load)),
                "FSDP1 misnames a compiled block's state (fsdp1_loads_a_compiled_block)",
            ),
            (
                is_fsdp1 and huggingface.is_used(phase),
                "FSDP1 gives its weights as ShardedTensors, which cannot be cut into Q, K and V",
            ),
            (
                layout.sharding == "fsdp1" and freezes,
                "FSDP1 freezes part of a block only with use_orig_params",
            ),
        ):
            if blocked:
                return reason
        return super().obstacle(phase, device) or low_precision_limits.obstacle(
            phase, self.schedules[layout.schedule].chunks
        )


BACKEND = Torch()
