from sameloss.common.spec.layout import Layout
from sameloss.suite.scenarios.known import reproduction
from sameloss.suite.testcase import ScenarioTest

ONE_RANK = "sameloss.torch_cases.repros.one_rank"
TWO_RANKS = "sameloss.torch_cases.repros.two_ranks"
SHARDING = "sameloss.torch_cases.repros.sharding"
PIPELINES = "sameloss.torch_cases.repros.pipelines"
HUGGINGFACE = "sameloss.torch_cases.repros.huggingface"
LOADER = "sameloss.torch_cases.repros.data_loader"

CONSOLIDATION = ("torch.distributed.checkpoint._consolidate_hf_safetensors", "safetensors")
TORCHDATA = ("torchdata.stateful_dataloader",)
DIVIDES = ("torch.distributed.fsdp.FSDPModule.set_force_sum_reduction_for_comms",)


class TestKnown(ScenarioTest):
    framework = "torch"
    scenarios = (
        reproduction(ONE_RANK, "reading_state_takes_no_step"),
        reproduction(ONE_RANK, "load_into_fresh_optimizer"),
        reproduction(ONE_RANK, "restore_with_gradients_left"),
        reproduction(ONE_RANK, "restore_with_frozen_parameters"),
        reproduction(ONE_RANK, "parameter_without_a_gradient_loads"),
        reproduction(ONE_RANK, "fp32_moments_stay_fp32"),
        reproduction(ONE_RANK, "milestones_come_back_as_numbers"),
        reproduction(ONE_RANK, "damaged_shard_is_refused"),
        reproduction(ONE_RANK, "padding_row_is_read"),
        reproduction(TWO_RANKS, "foreach_takes_plain_and_distributed_tensors", Layout(tp=2)),
        reproduction(TWO_RANKS, "fused_sgd_takes_distributed_tensors", Layout(dp=2)),
        reproduction(TWO_RANKS, "fused_adam_spans_meshes", Layout(tp=2)),
        reproduction(TWO_RANKS, "fsdp2_averages_gradients", Layout(dp=2)),
        reproduction(SHARDING, "fsdp2_divides_once", needs=DIVIDES),
        reproduction(SHARDING, "fsdp2_divides_over_gloo", Layout(dp=2), needs=DIVIDES),
        reproduction(SHARDING, "zero_describes_its_state", Layout(dp=2)),
        reproduction(SHARDING, "adafactor_steps_under_fsdp2", Layout(dp=2)),
        reproduction(
            SHARDING, "muon_resumes_under_tensor_parallelism", Layout(tp=2), ("torch.optim.Muon",)
        ),
        reproduction(SHARDING, "partial_gradient_divides_in_place", Layout(tp=2)),
        reproduction(SHARDING, "shards_draw_different_masks", Layout(tp=2)),
        reproduction(SHARDING, "context_parallel_runs_on_cpu", Layout(cp=2)),
        reproduction(HUGGINGFACE, "consolidation_keeps_a_scalar", needs=CONSOLIDATION),
        reproduction(HUGGINGFACE, "consolidation_takes_integers", needs=CONSOLIDATION),
        reproduction(LOADER, "resumed_loader_draws_nothing", needs=TORCHDATA),
        reproduction(LOADER, "loader_resumes_at_an_epochs_start", needs=TORCHDATA),
        reproduction(PIPELINES, "pipeline_starts_over_gloo", Layout(pp=2)),
        reproduction(PIPELINES, "v_schedule_starts_over_gloo", Layout(pp=2)),
        reproduction(PIPELINES, "shape_inference_draws_nothing", Layout(pp=2)),
        reproduction(PIPELINES, "pipeline_takes_ddp", Layout(dp=2)),
        reproduction(PIPELINES, "zero_bubble_keeps_fsdp2_gradients", Layout(pp=2)),
        reproduction(
            PIPELINES,
            "v_schedule_evaluates",
            Layout(pp=2),
            needs=("torch.distributed.pipelining.ScheduleZBVZeroBubble.eval",),
        ),
        reproduction(PIPELINES, "stage_may_return_a_slice", Layout(pp=2)),
        reproduction(
            PIPELINES,
            "dualpipe_v_averages_gradients",
            Layout(pp=2),
            needs=("torch.distributed.pipelining.ScheduleDualPipeV",),
        ),
    )
