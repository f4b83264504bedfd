"""The audit: each framework function that the cases claim to test, and a case that needs it.

`selftest` breaks one at a time, as quietly as it can, and that case must go red.
"""

from typing import NamedTuple


class Api(NamedTuple):
    """A framework function to break, and the case that must then fail."""

    target: str  # the function, as `module:name`
    how: str  # the name of a function in `breakages`
    case: str  # the case's id, without its framework's package
    cpu_only: bool = False


def _case(family: str, scenario: str) -> str:
    return f"test_{family}.Test{family.title().replace('_', '')}.test_{scenario}"


NOTHING, EMPTY, INPUT = "does_nothing", "returns_an_empty_dictionary", "returns_its_input"
ZEROS, DIRECT, BLOCK = "returns_zeros", "does_not_recompute", "only_runs_its_block"

ALONE, STAGES = _case("resume", "one_process"), _case("resume", "mid_epoch")
RESHARD, TP_RESHARD = _case("reshard", "1_1_1_to_1_1_1"), _case("reshard", "2_1_1_to_1_1_1")
BACKGROUND, FP16 = _case("crash", "background_save"), _case("precision", "fp16")
RECOMPUTE, PARITY = _case("recompute", "one_process"), _case("parity", "one_process")
PP, TP, DP = (_case("parity", n) for n in ("two_stages", "tensor_parallel", "data_parallel"))
LOGITS, INTERLEAVED = _case("roundtrip", "gpt"), _case("schedules", "interleaved")
ADAM, MOMENTUM = _case("optimizers", "adam"), _case("optimizers", "momentum")
FSDP1, STAGE1, STAGE2, STAGE3 = (
    _case("sharded", name) for name in ("fsdp1", "stage1", "stage2", "stage3")
)
EXPERTS, COMPILED = _case("moe", "expert_parallel"), _case("compile", "compiled_to_eager")
SEQUENCE, CONTEXT = (_case("sequence", f"{name}_parallel") for name in ("sequence", "context"))
EXPORT, LOADER = _case("export", "to_another_layout"), _case("loader", "mid_epoch")

TORCHDATA = "torchdata.stateful_dataloader"
ZERO = "torch.distributed.optim:ZeroRedundancyOptimizer"
DCP = "torch.distributed.checkpoint"
SCHEDULES = "torch.distributed.pipelining.schedules"
TORCH = (
    Api(f"{DCP}.state_dict:get_optimizer_state_dict", EMPTY, ALONE),
    Api(f"{DCP}.state_dict:set_optimizer_state_dict", NOTHING, ALONE),
    Api(f"{DCP}.state_dict:get_model_state_dict", EMPTY, ALONE),
    Api(f"{DCP}.state_dict:set_model_state_dict", NOTHING, FSDP1),
    Api(f"{DCP}:save", NOTHING, ALONE),
    Api(f"{DCP}:load", NOTHING, RESHARD),
    Api(f"{DCP}:async_save", "takes_no_copy", BACKGROUND),
    Api("torch.optim.lr_scheduler:SequentialLR.load_state_dict", NOTHING, ALONE),
    Api("torch.amp:GradScaler.load_state_dict", NOTHING, FP16),
    Api("torch.amp:GradScaler.update", NOTHING, FP16),
    Api("torch:set_rng_state", NOTHING, ALONE, cpu_only=True),
    Api("torch.distributed.tensor.parallel:parallelize_module", INPUT, TP),
    Api("torch.distributed.fsdp:fully_shard", INPUT, DP),
    Api("torch.distributed.fsdp:FullyShardedDataParallel.clip_grad_norm_", NOTHING, FSDP1),
    Api(f"{SCHEDULES}:PipelineScheduleSingle.step", NOTHING, PP),
    Api(f"{SCHEDULES}:PipelineScheduleMulti.step", NOTHING, INTERLEAVED),
    Api(f"{SCHEDULES}:Schedule1F1B.eval", ZEROS, LOGITS),
    Api("torch.distributed:all_reduce", NOTHING, PP),
    Api("torch.utils.checkpoint:checkpoint", DIRECT, RECOMPUTE),
    Api("torch.nn.utils:get_total_norm", ZEROS, PARITY),
    Api("torch.optim:AdamW.step", NOTHING, PARITY),
    Api("torch.optim:Adam.step", NOTHING, ADAM),
    Api("torch.optim:SGD.step", NOTHING, MOMENTUM),
    Api("torch.optim:Muon.step", NOTHING, _case("optimizers", "muon")),
    Api("torch.nn.parallel:DistributedDataParallel._post_forward", INPUT, _case("sharded", "ddp")),
    Api(f"{ZERO}.load_state_dict", NOTHING, _case("sharded", "zero")),
    Api("torch.distributed._functional_collectives:all_to_all_single_autograd", ZEROS, EXPERTS),
    Api("torch.distributed.tensor.parallel:SequenceParallel._apply", INPUT, SEQUENCE),
    Api(
        "torch.distributed.tensor.parallel:loss_parallel", BLOCK, _case("sequence", "loss_parallel")
    ),
    Api("torch.distributed.tensor.experimental:context_parallel", BLOCK, CONTEXT),
    Api("torch:compile", INPUT, COMPILED),
    Api(f"{DCP}:HuggingFaceStorageWriter.finish", NOTHING, EXPORT),
    Api(f"{DCP}:HuggingFaceStorageReader._process_read_request", NOTHING, EXPORT),
    Api(f"{TORCHDATA}:StatefulDataLoader.state_dict", EMPTY, LOADER),
    Api(f"{TORCHDATA}:StatefulDataLoader.load_state_dict", NOTHING, LOADER),
    Api(f"{TORCHDATA}.sampler:StatefulDistributedSampler.load_state_dict", NOTHING, LOADER),
)

FLEET = "paddle.distributed.fleet"
PARALLEL = f"{FLEET}.meta_parallel"
SHARDING_1 = (
    f"{FLEET}.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer:DygraphShardingOptimizer"
)
SHARDING_2 = f"{PARALLEL}.sharding.group_sharded_optimizer_stage2:GroupShardedOptimizerStage2"
SHARDING_3 = f"{PARALLEL}.sharding.group_sharded_stage3:GroupShardedStage3"
UTILS, SP = f"{FLEET}.utils", f"{FLEET}.utils.sequence_parallel_utils"
V2, TRACKER = _case("sharded", "stage1_v2"), _case("sequence", "tracker")
FLEX = "paddle.distributed.flex_checkpoint.dcp"
AUTO, AUTO_TP = "paddle.distributed.auto_parallel.api", _case("auto_parallel", "tensor")
PADDLE = (
    Api("paddle.optimizer:AdamW.sharded_state_dict", EMPTY, RESHARD),
    Api("paddle.nn:Layer.sharded_state_dict", EMPTY, RESHARD),
    Api(f"{PARALLEL}:ColumnParallelLinear.sharded_state_dict", EMPTY, TP_RESHARD),
    Api(f"{PARALLEL}:RowParallelLinear.sharded_state_dict", EMPTY, TP_RESHARD),
    Api(f"{PARALLEL}:VocabParallelEmbedding.sharded_state_dict", EMPTY, TP_RESHARD),
    Api(f"{SHARDING_2}.sharded_state_dict", EMPTY, STAGE2),
    Api(f"{SHARDING_3}._sharded_state_dict", EMPTY, STAGE3),
    Api(f"{SHARDING_3}.get_all_parameters", NOTHING, STAGE3),
    Api(f"{SHARDING_3}.align_param_to_buffer_and_clear_slice_param", NOTHING, STAGE3),
    Api("paddle.distributed:save_state_dict", NOTHING, ALONE),
    Api("paddle.distributed:load_state_dict", NOTHING, RESHARD),
    Api(f"{FLEX}.save_state_dict:clear_async_save_task_queue", NOTHING, BACKGROUND),
    Api(f"{PARALLEL}:PipelineLayer.save_state_dict", NOTHING, STAGES),
    Api(f"{PARALLEL}:PipelineLayer.set_state_dir", NOTHING, STAGES),
    Api("paddle.optimizer:Optimizer.set_state_dict", NOTHING, STAGES),
    Api("paddle.optimizer.lr:LinearWarmup.set_state_dict", NOTHING, ALONE),
    Api("paddle.amp:GradScaler.load_state_dict", NOTHING, FP16),
    Api("paddle.amp:GradScaler.update", NOTHING, FP16),
    Api("paddle:set_rng_state", NOTHING, ALONE),
    Api(f"{FLEET}:distributed_model", INPUT, DP),
    Api(f"{FLEET}:distributed_optimizer", INPUT, PP),
    Api(f"{SHARDING_1}.reduce_gradients", NOTHING, STAGE1),
    Api(f"{SHARDING_2}.step", NOTHING, STAGE2),
    Api(f"{PARALLEL}:PipelineParallel.train_batch", ZEROS, PP),
    Api(f"{PARALLEL}:PipelineParallelWithInterleave.train_batch", ZEROS, INTERLEAVED),
    Api(f"{PARALLEL}:PipelineParallel.eval_batch", ZEROS, LOGITS),
    Api(f"{FLEET}.utils:recompute", DIRECT, RECOMPUTE),
    Api("paddle.nn:ClipGradByGlobalNorm.__call__", INPUT, PARITY),
    Api("paddle.optimizer:AdamW.step", NOTHING, PARITY),
    Api("paddle.optimizer:Adam.step", NOTHING, ADAM),
    Api("paddle.optimizer:Momentum.step", NOTHING, MOMENTUM),
    Api("paddle.optimizer:Lamb.step", NOTHING, _case("optimizers", "lamb")),
    Api(f"{SHARDING_1}V2.sharded_state_dict", EMPTY, V2),
    Api(f"{SHARDING_1}V2._sharding_sync_parameters", NOTHING, V2),
    Api(f"{SHARDING_1}V2.register_reduce_overlap_hook", NOTHING, f"{V2}_overlap"),
    Api(f"{UTILS}.mix_precision_utils:MixPrecisionLayer.__init__", NOTHING, V2),
    Api("paddle.distributed:alltoall_single", NOTHING, EXPERTS),
    Api("paddle.distributed:shard_weight", INPUT, EXPERTS),
    Api(f"{SP}:register_sequence_parallel_allreduce_hooks", NOTHING, SEQUENCE),
    Api(f"{SP}:reduce_scatter", ZEROS, SEQUENCE),
    Api(f"{SP}:ColumnSequenceParallelLinear.sharded_state_dict", EMPTY, SEQUENCE),
    Api(f"{UTILS}.hybrid_parallel_util:fused_allreduce_gradients_with_group", NOTHING, CONTEXT),
    Api(f"{FLEET}.layers.mpu.random:RNGStatesTracker.set_states_tracker", NOTHING, TRACKER),
    Api("paddle.jit:to_static", INPUT, COMPILED),
    Api(f"{FLEX}.full_param:assign_sharded_slice", NOTHING, EXPORT),
    Api(f"{FLEX}.load_state_dict:_handle_aoa", NOTHING, EXPORT),
    Api("paddle.io:DistributedBatchSampler.set_epoch", NOTHING, LOADER),
    Api("paddle.distributed:shard_optimizer", INPUT, _case("auto_parallel", "stage1")),
    Api("paddle.distributed:ColWiseParallel.apply", NOTHING, AUTO_TP),
    Api("paddle.distributed:RowWiseParallel.apply", NOTHING, AUTO_TP),
    Api(
        "paddle.distributed:ShardingStage3._shard_parameter",
        NOTHING,
        _case("auto_parallel", "stage3"),
    ),
    Api(f"{AUTO}:_ShardOptimizer.state_dict", EMPTY, _case("auto_parallel", "stage1_to_tensor")),
)

APIS = {"torch": TORCH, "paddle": PADDLE}
