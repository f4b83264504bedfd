from functools import partial

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call
from sameloss.suite.scenarios.known import reproduction
from sameloss.suite.testcase import ScenarioTest
from sameloss.torch_cases.backend import library

script = partial(reproduction, "sameloss.torch_cases.repros")

CONSOLIDATION = ("torch.distributed.checkpoint._consolidate_hf_safetensors", "safetensors")
RING = ("torch.distributed.tensor.experimental._context_parallel._attention",)
TORCHDATA = ("torchdata.stateful_dataloader",)
DIVIDES = ("torch.distributed.fsdp.FSDPModule.set_force_sum_reduction_for_comms",)
# For scripts under Transformers' own plan for TP, which first needs to know its device.
planned = partial(
    script,
    layout=Layout(tp=2),
    needs=library.NEEDS,
    first=(Call("sameloss.torch_cases.backend.library.trainer:choose_device"),),
)


class TestKnown(ScenarioTest):
    scenarios = (
        script("reading_state_takes_no_step"),
        script("load_into_fresh_optimizer"),
        script("restore_with_gradients_left"),
        script("restore_with_frozen_parameters"),
        script("parameter_without_a_gradient_loads"),
        script("fp32_moments_stay_fp32"),
        script("milestones_come_back_as_numbers"),
        script("damaged_shard_is_refused"),
        script("killed_dcp_save_mixes_nothing"),
        script("padding_row_is_read"),
        script("running_variance_is_unbiased"),
        script("rmsprop_adds_epsilon_after_the_root"),
        script("weight_norm_gain_keeps_its_axes"),
        script("batch_norm_keeps_one_ranks_statistics", Layout(dp=2)),
        script("foreach_takes_plain_and_distributed_tensors", Layout(tp=2)),
        script("fused_sgd_takes_distributed_tensors", Layout(dp=2)),
        script("fused_adam_spans_meshes", Layout(tp=2)),
        script("fsdp2_averages_gradients", Layout(dp=2)),
        script("fsdp2_divides_once", needs=DIVIDES),
        script("fsdp2_divides_over_gloo", Layout(dp=2), needs=DIVIDES),
        script("zero_describes_its_state", Layout(dp=2)),
        script("ddp_resumes_on_three_ranks", Layout(dp=3)),
        script("background_save_takes_sharded_tensors"),
        script("adafactor_steps_under_fsdp2", Layout(dp=2)),
        script("muon_resumes_under_tensor_parallelism", Layout(tp=2), ("torch.optim.Muon",)),
        script("partial_gradient_divides_in_place", Layout(tp=2)),
        script("shards_draw_different_masks", Layout(tp=2)),
        script("context_parallel_runs_on_cpu", Layout(cp=2)),
        script("ring_attention_takes_any_length", Layout(cp=2), RING),
        script("consolidation_keeps_a_scalar", needs=CONSOLIDATION),
        script("consolidation_takes_integers", needs=CONSOLIDATION),
        script("resumed_loader_draws_nothing", needs=TORCHDATA),
        script("loader_resumes_at_an_epochs_start", needs=TORCHDATA),
        script("background_save_takes_8_bit_state", needs=("torchao",)),
        script("deepcopy_takes_8_bit_state", needs=("torchao",)),
        script("pipeline_starts_over_gloo", Layout(pp=2)),
        script("v_schedule_starts_over_gloo", Layout(pp=2)),
        script("shape_inference_draws_nothing", Layout(pp=2)),
        script("pipeline_takes_ddp", Layout(dp=2)),
        script("zero_bubble_keeps_fsdp2_gradients", Layout(pp=2)),
        script(
            "v_schedule_evaluates",
            Layout(pp=2),
            needs=("torch.distributed.pipelining.ScheduleZBVZeroBubble.eval",),
        ),
        script("stage_may_return_a_slice", Layout(pp=2)),
        script(
            "dualpipe_v_averages_gradients",
            Layout(pp=2),
            needs=("torch.distributed.pipelining.ScheduleDualPipeV",),
        ),
        script("zero_bubble_averages_ddp_gradients", Layout(pp=2, dp=2)),
        script("rank_without_a_shard_loads", Layout(dp=2)),
        script("uneven_rows_save_under_fsdp2_and_tp", Layout(tp=2, dp=3)),
        script("zero_bubble_takes_a_view", Layout(pp=2)),
        script("compile_splits_a_collectives_result"),
        script("muon_steps_fewer_rows_than_ranks", Layout(dp=2), ("torch.optim.Muon",)),
        script("fsdp1_loads_a_compiled_block", Layout(dp=2)),
        script("fsdp1_loads_plain_sgd", Layout(dp=2)),
        script("compiled_block_passes_its_gradient", Layout(tp=2)),
        script(
            "accumulation_sums_norm_gradients_once",
            Layout(tp=2),
            ("transformers.distributed.tensor_parallel",),
        ),
        script("from_pretrained_aligns_its_weights", needs=("transformers",)),
        script("linear_takes_a_split_sequence", Layout(tp=2)),
        planned("split_export_keeps_weights_tied"),
        planned("tied_model_saves_after_a_load"),
    )
