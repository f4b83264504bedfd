from functools import partial

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call
from sameloss.paddle_cases.backend import OVERLAP, STAGE3, V2
from sameloss.paddle_cases.backend.training.auto_parallel import GRADIENT_SHARDING
from sameloss.suite.scenarios.known import reproduction
from sameloss.suite.testcase import ScenarioTest

script = partial(reproduction, "sameloss.paddle_cases.repros")
# A script cannot skip itself, so these first skip its case on a device that lacks the feature.
v2 = partial(
    script, first=(Call("sameloss.paddle_cases.backend.training.stage1_v2:require_buffers"),)
)
auto = partial(
    script, first=(Call("sameloss.paddle_cases.backend.training.auto_parallel.parallel:start"),)
)
library = partial(script, needs=("paddleformers",))
# These families import PaddleFleet, which has no CPU build.
shimmed = partial(library, first=(Call("sameloss.paddle_cases.backend.library.shims:start"),))
LINEAR_V2 = "paddle._C_ops.linear_v2"


class TestKnown(ScenarioTest):
    scenarios = (
        # `numpy.dtypes` came with NumPy 1.25. Older versions allow the conversion silently.
        script("float_of_one_element", needs=("numpy.dtypes",)),
        script("optimizer_of_a_rebuilt_model"),
        script("cosine_from_last_epoch"),
        script("mean_leaves_out_ignored_labels"),
        script("clip_spans_parameter_groups"),
        script("adam_counts_steps_as_a_power"),
        script("padding_row_is_zeros"),
        script("running_variance_is_biased"),
        script("rmsprop_adds_epsilon_under_the_root"),
        script("weight_norm_gain_is_a_vector"),
        script("adam_rounds_beta_first"),
        script("adam_forgets_a_large_step_count"),
        script("float64_has_fp32_settings"),
        script("background_save_runs_on_cpu", unaided=True),
        script("background_save_takes_a_snapshot"),
        script("failed_background_save_raises"),
        script("every_optimizer_describes_its_state"),
        script("flex_load_fills_a_fresh_optimizer"),
        script("amsgrad_describes_its_state"),
        script("frozen_norm_passes_its_gradient"),
        script("compiled_dropout_uses_the_tracker"),
        script("flex_joins_flat_shards", Layout(dp=2)),
        script("stage2_reduces_compiled_gradients", Layout(dp=2, sharding="stage2")),
        script("one_stage_averages_gradients", Layout(dp=2)),
        script("fp16_all_reduce", Layout(dp=2)),
        script("float64_loss_in_a_pipeline", Layout(pp=2)),
        script("clip_counts_tied_weights_once", Layout(pp=2)),
        script("lamb_takes_whole_norms", Layout(tp=2)),
        script(
            "stage3_restores_a_small_parameter",
            Layout(dp=2, sharding="stage3"),
            needs=(f"paddle.{STAGE3}.init_slice_param",),
        ),
        script(
            "dualpipe_v_saves",
            Layout(pp=2, schedule="dualpipe_v"),
            needs=("paddle.distributed.fleet.meta_parallel.DualPipeVParallel",),
        ),
        v2("v2_trains_without_main_grad", Layout(dp=2, sharding=V2)),
        v2("v2_clip_counts_tied_weights_once", Layout(pp=2, dp=2, sharding=V2)),
        v2("v2_sums_the_first_step_over_sep", Layout(dp=2, cp=2, sharding=V2)),
        v2("overlap_sums_tied_gradients", Layout(pp=2, dp=2, sharding=OVERLAP)),
        v2("v2_recovers_from_an_overflow", Layout(dp=2, sharding=V2)),
        v2("overlap_takes_a_loss_scaler", Layout(dp=2, sharding=OVERLAP)),
        v2(
            "pipeline_overlap_keeps_experts_apart",
            Layout(pp=2, dp=2, ep=2, sharding=OVERLAP),
        ),
        script("clip_counts_split_weights_once_under_sep", Layout(tp=2, cp=2)),
        v2("clip_counts_split_weights_once_beside_experts", Layout(tp=2, dp=2, ep=2)),
        script("fused_sequence_parallel_hooks", Layout(tp=2, sp=True)),
        script("stage3_releases_frozen_weights", Layout(dp=2, sharding="stage3")),
        script("stage1_reduces_a_transposed_gradient", Layout(dp=2, sharding="stage1")),
        script("aoa_copies_to_two_tensors"),
        script("safetensors_load_takes_int64"),
        script("flex_loads_an_older_checkpoint"),
        script("flipped_bit_is_refused"),
        script("killed_layer_save_mixes_nothing"),
        auto("auto_parallel_takes_an_uneven_split", Layout(tp=2, auto=True)),
        auto("reading_sharded_state_takes_no_step", Layout(dp=2, auto=True)),
        auto("distributed_tensor_describes_its_shard", Layout(tp=2, auto=True)),
        auto("stage2_shards_a_tied_gradient", Layout(dp=2, auto=True), (GRADIENT_SHARDING,)),
        auto("linear_leaves_gradients_partial", Layout(dp=2, auto=True), (LINEAR_V2,)),
        auto("one_process_loads_a_distributed_tensor", Layout(auto=True)),
        library("pipe_scales_its_rope", Layout(pp=2)),
        library("pipe_reads_rope_parameters", Layout(pp=2)),
        library("pipe_keeps_its_window", Layout(pp=2)),
        library("pipe_attention_is_causal", Layout(pp=2)),
        library("pipe_finds_its_layers", Layout(pp=2)),
        library("tied_moments_load_into_a_pipeline", Layout(pp=2)),
        library("fused_weights_reshard", Layout(tp=2)),
        library("qk_norm_sums_its_gradients", Layout(tp=2)),
        library("no_token_is_padding_by_default"),
        library("yarn_takes_its_factor"),
        shimmed("export_keeps_a_routers_precision"),
        library("gemma3_slides_with_its_own_theta"),
        library("gemma3_keeps_an_untied_head"),
        library("gemma3_exports_every_layer"),
        library("gemma3_describes_its_tied_table", Layout(tp=2)),
        library("phi3_exports_a_split_mlp", Layout(tp=2)),
        library("gpt_oss_describes_its_sinks", Layout(tp=2)),
        shimmed("qwen3_next_is_causal"),
        shimmed("qwen3_next_exports_its_weights"),
        shimmed("deepseek_takes_unscaled_rope"),
        shimmed("deepseek_splits_its_heads", Layout(tp=2)),
        shimmed("deepseek_pipe_takes_a_batch"),
        library("ernie_moe_takes_a_null_setting"),
    )
