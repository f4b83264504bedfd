"""The planted faults, by the kind of real fault that they stand for.

Each fault is planted by the function of the same name, in `shared` or else in each backend's
`faults` module. The last two kinds break the framework functions that `apis` lists.
"""

from dataclasses import dataclass

from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.selftest import shared
from sameloss.suite.selftest.apis import APIS, Api


@dataclass(frozen=True)
class Fault:
    """A bug to plant, and how the suite must report it.

    A mistake in planting also fails the case, so the failure must have one of `statuses` and match
    `message`.
    """

    name: str
    case: str  # the id of the case that must catch it
    lost: tuple[str, ...] | None = ()  # the exact state to be named; None if that depends on chance
    frameworks: tuple[str, ...] = FRAMEWORKS
    statuses: tuple[str, ...] = ("fail",)
    message: str = ""
    api: Api | None = None

    def plant(self, framework: str) -> str:
        if self.api:
            return f"sameloss.suite.selftest.breakages:{self.api.how} {self.api.target}"
        own = f"sameloss.{framework}_cases.backend.faults"
        return f"{shared.__name__ if hasattr(shared, self.name) else own}:{self.name}"


def _case(family: str, scenario: str) -> str:
    return f"{{framework}}_cases.test_{family}.Test{family.title()}.test_{scenario}"


def _named(name: str, scenario: str, cause: str) -> Fault:
    """A fault of `test_tokens`, whose failure must name its cause."""
    return Fault(name, _case("tokens", scenario), message=f"Likely cause: [^.]*{cause}")


def _broken(framework: str, api: Api) -> Fault:
    name = api.target.replace(":", ".").removeprefix(f"{framework}.")
    case = f"{framework}_cases.{api.case}"
    return Fault(name, case, None, (framework,), ("fail", "error"), api=api)


RESUME, PARITY = _case("resume", "mid_epoch"), _case("parity", "two_stages")
SPLIT, MERGE = _case("reshard", "1_1_1_to_2_1_1"), _case("reshard", "2_1_1_to_1_1_1")
EXPERTS, SEQUENCE = _case("moe", "expert_parallel"), _case("sequence", "sequence_parallel")
LLAMA = _case("models", "llama_sharded")
LOW_PRECISION = "torch_cases.test_low_precision.TestLowPrecision.test_"
HANDOVER = "suite.test_handover.TestHandover.test_{}_1_1_1_to_{}_1_1_1"
TENSORS = ("parameters", "optimizer")
# Matches a rank that is still generating at the timeout, or Paddle's gloo timing out before that.
HANG = r"did not end within[\s\S]* in greedy\n|gloo/.* TIMEOUT "

# The first fault of each kind makes up the quick tier.
KINDS = {
    "random state": (
        Fault("generator_not_restored", RESUME, ("rng",)),
        Fault("generator_consumed_by_the_loader", RESUME, ("rng",)),
        Fault("generator_of_rank_0_for_all", RESUME, ("rng",)),
        Fault("recompute_draws_new_masks", _case("recompute", "one_process")),
    ),
    "tied weights": (
        Fault("tied_copies_drift", PARITY),
        Fault("tied_moments_restored_on_one_stage", RESUME, ("optimizer",)),
    ),
    "data position": (
        Fault("data_starts_over", RESUME, ("data",)),
        Fault("data_off_by_one_batch", _case("resume", "epoch_end"), ("data",)),
        Fault("data_counted_per_replica", _case("reshard", "1_1_2_to_1_1_1"), ("data",)),
        Fault("loader_state_not_restored", _case("loader", "mid_epoch"), ("data",)),
        Fault("shuffle_forgets_its_epoch", RESUME, ("data",)),
    ),
    "Torch and Paddle differ": (
        Fault(
            "square_matrices_not_transposed",
            HANDOVER.format("paddle", "torch"),
            TENSORS,
            ("torch",),
        ),
        Fault(
            "beta_power_one_short", HANDOVER.format("torch", "paddle"), ("optimizer",), ("paddle",)
        ),
        Fault("gelu_of_the_other_kind", _case("parity", "one_process")),
        Fault("decay_reaches_every_vector", _case("parity", "one_process")),
    ),
    "optimizer state": (
        Fault("optimizer_silently_empty", RESUME, ("optimizer",)),
        Fault("optimizer_keys_collide", RESUME, ("optimizer",)),
        Fault(
            "scales_of_8_bit_state_not_restored",
            f"{LOW_PRECISION}adamw_8bit",
            ("optimizer",),
            ("torch",),
            message=r"exp_avg scales of rows .* is all zeros",
        ),
    ),
    "partial or async checkpoint": (
        Fault(
            "background_save_sees_the_next_step",
            _case("crash", "background_save"),
            (*TENSORS, "scheduler", "rng"),
        ),
        Fault(
            "newest_folder_taken_unchecked",
            _case("crash", "killed_before_shards"),
            statuses=("error",),
            message="manifest.json is missing",
        ),
        Fault("checksums_not_verified", _case("crash", "flipped_bit"), None),
        Fault("pruning_counts_damaged_ones", _case("crash", "keeping_two_spares_the_whole_one")),
    ),
    "uneven shards": (
        Fault("leftover_vocabulary_dropped", SPLIT, TENSORS),
        Fault("padding_enters_the_softmax", _case("parity", "tensor_parallel"), (), ("paddle",)),
    ),
    "gradient scaling and clipping": (
        Fault("one_gradient_off_by_1e_4", PARITY),
        Fault("gradients_rescaled_twice", PARITY),
        Fault("clip_by_one_stage", PARITY),
        Fault(
            "mean_over_replicas_off_by_1e_4",
            f"{LOW_PRECISION}float8_rowwise_1_1_2_to_1_1_1",
            frameworks=("torch",),
            message="leaves the uninterrupted run at step 3",
        ),
    ),
    "master weights": (
        Fault("masters_rebuilt_from_bf16", _case("precision", "bf16_pipeline"), ("parameters",)),
        Fault("masters_not_refreshed", _case("precision", "bf16"), ("parameters",)),
    ),
    "learning-rate schedule": (
        Fault("scheduler_not_restored", RESUME, ("scheduler",)),
        Fault("rate_not_applied_after_loading", RESUME, ("scheduler",)),
    ),
    "fused QKV": (
        Fault("qkv_split_as_one_block", SPLIT, TENSORS),
        Fault("qkv_reordered_twice_in_a_merge", MERGE, TENSORS),
    ),
    "Adam's step count": (
        Fault("step_count_reset", RESUME, ("optimizer",)),
        Fault(
            "step_count_advanced_by_saving", _case("resume", "before_first_step"), ("optimizer",)
        ),
    ),
    "pipeline split": (
        Fault("leftover_layer_dropped", _case("parity", "uneven_stages")),
        Fault("layers_loaded_by_local_number", RESUME, ("parameters",)),
    ),
    "a silent fallback": (
        Fault("sharding_keeps_whole_copies", _case("sharded", "fsdp1"), (), ("torch",)),
        Fault(
            "float8_silently_off",
            f"{LOW_PRECISION}float8_tensorwise",
            frameworks=("torch",),
            message="a plain one, not tensorwise float8",
        ),
        Fault(
            "rowwise_scales_fall_back_to_tensorwise",
            f"{LOW_PRECISION}float8_rowwise",
            frameworks=("torch",),
            message="tensorwise float8, not rowwise float8",
        ),
        Fault(
            "moments_silently_stay_fp32",
            f"{LOW_PRECISION}adamw_8bit",
            frameworks=("torch",),
            message="not one with 8-bit state",
        ),
    ),
    "shard order": (
        Fault(
            "shards_sorted_as_text",
            "{framework}_cases.test_reshard.TestOddLayouts.test_11_1_1_to_1_1_1",
            TENSORS,
        ),
    ),
    "loss scaler": (
        Fault("scaler_growth_reset_by_loading", _case("precision", "fp16"), ("scaler",)),
        Fault("scaler_not_restored", _case("precision", "fp16_pipeline"), ("scaler",)),
    ),
    "generation hangs": (
        Fault(
            "ranks_stop_generating_alone",
            _case("generate", "{full_sharding}"),
            statuses=("timeout", "error"),
            message=HANG,
        ),
    ),
    "the second resume": (
        Fault("position_counted_from_the_restart", _case("resume", "twice"), ("data",)),
        Fault("scheduler_saved_as_it_was_loaded", _case("resume", "twice"), ("scheduler",)),
    ),
    "experts": (
        Fault("balancing_bias_lost", EXPERTS, ("parameters",)),
        Fault("experts_saved_under_local_numbers", _case("moe", "1_1_2_ep2_to_1_1_4_ep4"), TENSORS),
        Fault("expert_gradients_scaled_by_ep", EXPERTS, message=r"first in the gradient"),
        Fault("router_ignores_the_bias", EXPERTS, (), ("torch",), message="goes to the experts"),
        Fault("auxiliary_loss_dropped", EXPERTS, (), ("torch",), message="first in the gradient"),
    ),
    "sequence parallelism": (
        Fault("norm_gradient_not_summed", SEQUENCE, message="norm"),
        # DTensor's tracker has no state of its own: `generator_not_restored` covers it.
        Fault("tracker_not_restored", _case("sequence", "tracker"), ("rng",), ("paddle",)),
    ),
    "fine-tuning": (
        Fault("frozen_weights_not_saved", _case("finetune", "lora"), ("parameters",)),
        Fault("average_restarts_from_the_weights", _case("finetune", "average"), ("parameters",)),
    ),
    "uneven labels and packing": (
        _named("mean_of_means_by_micro_batch", "accumulation", "over the micro-batches"),
        _named("mean_of_means_in_a_pipeline", "pipeline", "over the pipeline's micro-batches"),
        _named("mean_of_means_by_replica", "data_parallel", "over the data-parallel ranks"),
        _named("mean_of_means_by_cp_rank", "context_parallel", "over the context-parallel ranks"),
        _named("mean_of_means_by_ep_rank", "expert_parallel", "over the expert-parallel ranks"),
        _named("ignored_labels_counted", "accumulation", "counts the ignored labels"),
        _named("attention_crosses_documents", "accumulation", "attention that crosses documents"),
        _named("positions_do_not_restart", "accumulation", "positions that do not restart"),
    ),
    "a library's model": (
        Fault("library_optimizer_not_loaded", f"{LLAMA}_resumes", ("optimizer",)),
        Fault("float32_kernel_off_by_1e_4", LLAMA, (), ("torch",), message="leaves the referee"),
        Fault("library_ignores_rope_scaling", LLAMA, (), ("torch",), message="`rope_scaling`"),
        Fault("library_leaves_a_tensor_unloaded", LLAMA, (), ("torch",), message="did not load"),
        Fault("library_plan_not_applied", LLAMA, (), ("torch",), message="none, not sharding"),
    ),
    **{
        f"{framework} API": tuple(_broken(framework, api) for api in apis)
        for framework, apis in APIS.items()
    },
}
