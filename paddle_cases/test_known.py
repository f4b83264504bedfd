from sameloss.common.spec.layout import Layout
from sameloss.paddle_cases.backend import OVERLAP, STAGE3, V2
from sameloss.suite.scenarios.known import reproduction
from sameloss.suite.testcase import ScenarioTest

AUTO = "sameloss.paddle_cases.repros.auto_parallel"
ONE_RANK = "sameloss.paddle_cases.repros.one_rank"
HYBRID = "sameloss.paddle_cases.repros.hybrid"
TWO_RANKS = "sameloss.paddle_cases.repros.two_ranks"


class TestKnown(ScenarioTest):
    framework = "paddle"
    scenarios = (
        # `numpy.dtypes` came with NumPy 1.25. Older versions allow the conversion silently.
        reproduction(ONE_RANK, "float_of_one_element", needs=("numpy.dtypes",)),
        reproduction(ONE_RANK, "optimizer_of_a_rebuilt_model"),
        reproduction(ONE_RANK, "cosine_from_last_epoch"),
        reproduction(ONE_RANK, "clip_spans_parameter_groups"),
        reproduction(ONE_RANK, "adam_counts_steps_as_a_power"),
        reproduction(ONE_RANK, "padding_row_is_zeros"),
        reproduction(ONE_RANK, "background_save_takes_a_snapshot"),
        reproduction(ONE_RANK, "failed_background_save_raises"),
        reproduction(ONE_RANK, "every_optimizer_describes_its_state"),
        reproduction(ONE_RANK, "flex_load_fills_a_fresh_optimizer"),
        reproduction(ONE_RANK, "amsgrad_describes_its_state"),
        reproduction(ONE_RANK, "frozen_norm_passes_its_gradient"),
        reproduction(ONE_RANK, "compiled_dropout_uses_the_tracker"),
        reproduction(TWO_RANKS, "flex_joins_flat_shards", Layout(dp=2)),
        reproduction(
            TWO_RANKS, "stage2_reduces_compiled_gradients", Layout(dp=2, sharding="stage2")
        ),
        reproduction(TWO_RANKS, "one_stage_averages_gradients", Layout(dp=2)),
        reproduction(TWO_RANKS, "fp16_all_reduce", Layout(dp=2)),
        reproduction(TWO_RANKS, "float64_loss_in_a_pipeline", Layout(pp=2)),
        reproduction(TWO_RANKS, "clip_counts_tied_weights_once", Layout(pp=2)),
        reproduction(TWO_RANKS, "lamb_takes_whole_norms", Layout(tp=2)),
        reproduction(
            TWO_RANKS,
            "stage3_restores_a_small_parameter",
            Layout(dp=2, sharding="stage3"),
            needs=(f"paddle.{STAGE3}.init_slice_param",),
        ),
        reproduction(
            TWO_RANKS,
            "dualpipe_v_saves",
            Layout(pp=2, schedule="dualpipe_v"),
            needs=("paddle.distributed.fleet.meta_parallel.DualPipeVParallel",),
        ),
        reproduction(HYBRID, "v2_trains_without_main_grad", Layout(dp=2, sharding=V2)),
        reproduction(HYBRID, "v2_clip_counts_tied_weights_once", Layout(pp=2, dp=2, sharding=V2)),
        reproduction(HYBRID, "v2_sums_the_first_step_over_sep", Layout(dp=2, cp=2, sharding=V2)),
        reproduction(HYBRID, "overlap_sums_tied_gradients", Layout(pp=2, dp=2, sharding=OVERLAP)),
        reproduction(HYBRID, "v2_recovers_from_an_overflow", Layout(dp=2, sharding=V2)),
        reproduction(HYBRID, "overlap_takes_a_loss_scaler", Layout(dp=2, sharding=OVERLAP)),
        reproduction(
            HYBRID,
            "pipeline_overlap_keeps_experts_apart",
            Layout(pp=2, dp=2, ep=2, sharding=OVERLAP),
        ),
        reproduction(HYBRID, "clip_counts_split_weights_once_under_sep", Layout(tp=2, cp=2)),
        reproduction(
            HYBRID, "clip_counts_split_weights_once_beside_experts", Layout(tp=2, dp=2, ep=2)
        ),
        reproduction(HYBRID, "fused_sequence_parallel_hooks", Layout(tp=2, sp=True)),
        reproduction(HYBRID, "stage3_releases_frozen_weights", Layout(dp=2, sharding="stage3")),
        reproduction(ONE_RANK, "aoa_copies_to_two_tensors"),
        reproduction(ONE_RANK, "safetensors_load_takes_int64"),
        reproduction(AUTO, "auto_parallel_takes_an_uneven_split", Layout(tp=2, auto=True)),
        reproduction(AUTO, "reading_sharded_state_takes_no_step", Layout(dp=2, auto=True)),
        reproduction(AUTO, "distributed_tensor_describes_its_shard", Layout(tp=2, auto=True)),
        reproduction(AUTO, "stage2_shards_a_tied_gradient", Layout(dp=2, auto=True)),
    )
